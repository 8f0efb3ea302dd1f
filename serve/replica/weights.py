"""Pulls a replica's model and its mounts, and keeps them in the cache for as long as it runs."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from headrace_core.errors import HeadraceError
from manifests.parse.uri import without_query
from serve.engines.engine import Engine
from serve.replica.model_files import ModelFiles, note_on_left_out
from serve.replica.settings import ReplicaSettings
from serve.replica.siblings.sharing import Sharing
from serve.weights.fetch import CheckFiles, LocalWeights, link_all, model_weights
from serve.weights.retry import Wait
from serve.weights.source import File, Select
from serve.weights.verify import describe_checks

log = logging.getLogger(__name__)


class ReplicaWeights:
    """Runs a replica's pull, and holds what its status says of it."""

    def __init__(
        self,
        engine: Engine,
        settings: ReplicaSettings,
        sharing: Sharing | None,
        is_wanted: Callable[[], bool],
        will_load: bool,
    ) -> None:
        """A pull stops once `is_wanted` is false. Without `will_load`, any size is accepted."""
        self.pulled_bytes = self.total_bytes = 0
        self.wait: Wait | None = None
        self.verified = self.digest = ""  # until the pull has ended
        self._engine, self._settings, self._sharing = engine, settings, sharing
        self._is_wanted, self._will_load = is_wanted, will_load
        self._files = ModelFiles(
            engine, settings.engine_args, settings.subfolder, settings.link_dir
        )
        self._pins = ExitStack()  # keeps the cache from evicting them

    async def pull(self) -> Path:
        """Pulls and links the mounts and the weights, and returns the model's folder."""
        # Mounts come first: they are small, and a wrong address should not wait for the model.
        links = {}
        for path, uri in self._settings.mounts:
            select = self._files.select_for_mount(Path(path))
            links[Path(path)] = await self._pull_and_pin(uri, select, lambda files, source: None)
        weights = await self._pull_and_pin(self._settings.uri, self._files.select, self._check)
        self.verified = describe_checks(weights.checks)
        log.info("verified %s", self.verified)
        # The mounts count, since a stream may resume only on a replica with the same adapters.
        self.digest = "+".join(part.digest for part in (weights, *links.values()))
        for note in filter(None, map(note_on_left_out, (weights, *links.values()))):
            log.info("%s", note)
            self._engine.notes.append(note)
        if self._settings.link_dir:
            links[self._settings.link_dir] = weights
        link_all({target: part.folder for target, part in links.items()})
        return weights.folder / self._files.model_path

    def unpin(self) -> None:
        self._pins.close()

    async def _pull_and_pin(self, uri: str, select: Select, check: CheckFiles) -> LocalWeights:
        log.info("pulling %s", without_query(uri))
        pull = model_weights(
            uri,
            self._on_progress,
            check,
            select=select,
            on_wait=self._on_wait,
            opens_all=self._engine.needs_hf_model,
            supplier_for=self._sharing.supplier_for if self._sharing else None,
        )
        try:
            return await asyncio.to_thread(self._pins.enter_context, pull)
        finally:
            self.wait = None
            if self._sharing:
                self._sharing.end_pull()

    def _check(self, files: list[File], source_name: str) -> None:
        """Rejects, before the download, a model that the engine cannot load or fit in memory."""
        if self._will_load:
            self._files.require_servable()

    def _on_progress(self, done_bytes: int, total_bytes: int) -> None:
        self._require_wanted()
        if self._sharing and done_bytes > self.pulled_bytes:
            self._sharing.note_progress()
        self.pulled_bytes, self.total_bytes = done_bytes, total_bytes

    def _on_wait(self, wait: Wait | None) -> None:
        self._require_wanted()
        if wait and not self.wait:
            log.warning("%s", wait)
        self.wait = wait

    def _require_wanted(self) -> None:
        if not self._is_wanted():  # raising here is the only way to stop the download's threads
            raise HeadraceError("the pull was stopped")
