"""Connects a replica to its siblings: what it takes during its start, and what it then gives."""

import logging
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from serve.engines.compile_cache import CompileCache
from serve.protocol import MAX_SIBLINGS, Siblings
from serve.replica.siblings.client import SiblingClient, SiblingFailed
from serve.replica.siblings.compiled import OfferedCache, take_cache
from serve.replica.siblings.model import SharedModel
from serve.replica.siblings.pacer import Pacer
from serve.replica.siblings.server import FilePart, SiblingServer
from serve.weights.source import File

log = logging.getLogger(__name__)
_INTRODUCTION_WAIT_S = 10  # the autoscaler learns a pod's address a second or two after its start


class Sharing:
    """Listens at `address` once the autoscaler has named its siblings.

    While `is_serving`, it spends at most `cpus` on giving.
    """

    def __init__(
        self, address: tuple[str, int], cpus: float, is_serving: Callable[[], bool]
    ) -> None:
        self._address, self._is_serving = address, is_serving
        self._pacer = Pacer(cpus, is_serving)
        self._boot_id = secrets.token_hex(8)
        self._client = SiblingClient()
        self._server: SiblingServer | None = None
        self._siblings: Siblings | None = None
        self._introduced = threading.Event()
        self._wait_until_s = time.monotonic() + _INTRODUCTION_WAIT_S
        self._models: dict[str, SharedModel] = {}
        self._compiled: OfferedCache | None = None

    @property
    def version(self) -> str:
        return self._siblings.version if self._siblings else ""

    @property
    def taken_bytes(self) -> int:
        return sum(model.taken_bytes for model in list(self._models.values()))

    def introduce(self, siblings: Siblings) -> None:
        self._client.key = siblings.key
        if self._server:
            self._server.key = siblings.key
        elif not self._siblings:
            try:
                self._server = SiblingServer(
                    self._address, siblings.key, self._respond, self._pacer
                )
            except OSError as error:
                log.warning("siblings get nothing from port %d: %s", self._address[1], error)
        self._siblings = siblings
        self._introduced.set()

    def supplier_for(self, digest: str, files: list[File]) -> SharedModel:
        self.end_pull()  # of an earlier listing
        model = SharedModel(
            digest, files, self._boot_id, self._client, self._await_siblings, self._is_serving
        )
        self._models[model.name] = model
        return model

    def note_progress(self) -> None:
        for model in self._models.values():
            model.note_progress()

    def end_pull(self) -> None:
        for model in list(self._models.values()):
            model.end_pull()
        self._client.close_idle()

    def take_compile_cache(self, cache: CompileCache) -> None:
        """Completes the cache from the first sibling that has one with its key, if any does."""

        def index_of(url: str) -> bytes:
            with suppress(SiblingFailed):
                return self._client.ask(url, f"/compiled/{cache.key}")
            return b""

        siblings = self._await_siblings()
        urls = siblings.urls if siblings else ()
        pool = ThreadPoolExecutor(MAX_SIBLINGS)
        for url, index in zip(urls, pool.map(index_of, urls), strict=True):
            if index:
                try:
                    entries = take_cache(cache, self._client, url, index)
                    log.info("took %d entries of the compile cache from %s", entries, url)
                    break
                except ValueError as error:
                    log.warning("the compile cache of %s is not used: %s", url, error)
        pool.shutdown(wait=False)
        self._client.close_idle()

    def offer_compile_cache(self, cache: CompileCache) -> None:
        """Gives the cache from when its files have been hashed, which is not waited for."""

        def offer() -> None:
            self._compiled = OfferedCache(cache, self._pacer)
            log.info("it offers its compile cache %s to siblings", cache.key)

        threading.Thread(target=offer, name="compile-cache", daemon=True).start()

    def close(self) -> None:
        """Stops listening. It blocks for up to half a second."""
        self.end_pull()
        if self._server:
            self._server.shutdown()
            self._server.server_close()

    def _await_siblings(self) -> Siblings | None:
        self._introduced.wait(max(0.0, self._wait_until_s - time.monotonic()))
        return self._siblings

    def _respond(self, path: list[str], body: bytes) -> bytes | FilePart:
        compiled = self._compiled
        match path:
            case ["weights", name]:
                return self._models[name].answer(body)
            case ["weights", name, number]:
                return self._models[name].open_range(int(number))
            case ["compiled", key] if compiled and key == compiled.key:
                return compiled.index
            case ["compiled", key, number] if compiled and key == compiled.key:
                return compiled.open_file(int(number))
        raise LookupError(path)
