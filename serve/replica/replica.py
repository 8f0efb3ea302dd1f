"""A replica's life: pull, load, serve, drain."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from headrace_core.errors import HeadraceError
from manifests.spec import Mount
from serve.api.errors import ApiError
from serve.api.request_context import RequestContext
from serve.engines.engine import Engine
from serve.protocol import REFUSED_HEADER, Phase, ReplicaStatus
from serve.replica.watchdog import DEFAULT_HANG_TIMEOUT_S, Watchdog
from serve.weights.fetch import import_client, link_all, model_weights
from serve.weights.selection import files_under, require_model, weight_bytes
from serve.weights.source import File

log = logging.getLogger(__name__)
_WATCH_S = 0.5
_HOLD_POLL_S = 0.02
_DRAIN_BEGINS_WITHIN_S = 10


@dataclass(frozen=True)
class ReplicaSettings:
    uri: str
    served_name: str
    max_concurrency: int | None = None
    drain_timeout_s: float = 300
    hang_timeout_s: float = DEFAULT_HANG_TIMEOUT_S
    token_digest: str = ""
    link_dir: Path | None = None  # where the weights are also to be seen
    hold_file: Path | None = None  # while it exists this is a spare, which only does its imports
    subfolder: str = ""  # of the weights, with the model in it
    mounts: tuple[Mount, ...] = ()


class Replica:
    def __init__(self, engine: Engine, settings: ReplicaSettings) -> None:
        self.engine, self.settings = engine, settings
        self.phase: Phase = "pulling" if engine.needs_weights else "loading"
        self.phase_seconds: dict[Phase, float] = {}
        self.waiting = self.refused = 0
        self._requests: set[asyncio.Timeout] = set()  # expiring one ends its request
        self._phase_began_s = time.monotonic()
        self._pulled_bytes = self._total_bytes = 0
        self._digest = self._cause = ""
        self._saturated = False
        self._idle, self._leaving, self._ended = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._watchdog = Watchdog(settings.hang_timeout_s)
        self._weights = ExitStack()

    @property
    def running(self) -> int:
        return len(self._requests)

    @property
    def capacity(self) -> int:
        return min(self.settings.max_concurrency or self.engine.capacity, self.engine.capacity)

    def status(self) -> ReplicaStatus:
        return ReplicaStatus(
            phase=self.phase,
            engine=self.engine.name,
            served_name=self.settings.served_name,
            adapters=self.engine.adapters,
            pulled_bytes=self._pulled_bytes,
            total_bytes=self._total_bytes,
            weights_digest=self._digest,
            chat=self.engine.chat,
            capacity=self.capacity,
            running=self.running,
            stalled=self._watchdog.stalled,
            cause=self._cause,
            notes=tuple(self.engine.notes),
        )

    async def handle(self, ctx: RequestContext) -> None:
        try:
            async with asyncio.timeout(None) as abort:
                with self._slot(abort):
                    await self.engine.respond(ctx)
        except TimeoutError:
            cause = self._cause or "its drain timed out"
            raise ApiError(503, f"The replica stopped before it had answered: {cause}") from None

    async def live(self, stop: asyncio.Event) -> None:
        """Returns once `stop` is set and all requests have finished."""
        work = asyncio.create_task(self._start_and_watch())
        leave = asyncio.create_task(self._drain_after(stop))
        try:
            done, _ = await asyncio.wait([work, leave], return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        except Exception as error:
            self._cause = str(error)
            self._enter("failed")
            raise
        finally:
            work.cancel()
            leave.cancel()
            for request in self._requests:
                request.reschedule(0)
            self._ended.set()
            await self.engine.stop()  # only now: a signalled vLLM aborts its streams
            self._weights.close()

    async def drained(self) -> None:
        """Returns when the drain has ended, or soon if none begins, as at a container restart."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._leaving.wait(), _DRAIN_BEGINS_WITHIN_S)
            await self._ended.wait()

    async def _start_and_watch(self) -> None:
        for note in self.engine.notes:
            log.warning("%s", note)
        folder, _ = await asyncio.gather(self._pull(), self.engine.prepare())
        await self._load(folder)
        if self.phase == "loading":
            self._enter("ready")
        while True:
            activity = await self.engine.activity()
            self.waiting, self._saturated = activity.waiting, activity.saturated
            self._watchdog.observe(activity, time.monotonic())
            if self._watchdog.hung:
                raise HeadraceError(
                    f"the engine made no progress for {self._watchdog.timeout_s:g} s"
                )
            await asyncio.sleep(_WATCH_S)

    async def _load(self, folder: Path) -> None:
        await self.engine.load(folder)

    async def _pull(self) -> Path:
        if not self.engine.needs_weights:
            return Path()

        def progress(done_bytes: int, total_bytes: int) -> None:
            if self.phase != "pulling":  # the only way to stop the download's threads
                raise HeadraceError("the pull was stopped")
            self._pulled_bytes, self._total_bytes = done_bytes, total_bytes

        def accept(files: list[File], source: str) -> None:
            if subfolder := self.settings.subfolder:
                files, source = files_under(files, subfolder), f"{subfolder}/ of {source}"
            if self.engine.reads_model:
                require_model(files, source)
            self.engine.require_fit(weight_bytes(files))

        if self.settings.hold_file:
            await self._wait_as_spare(self.settings.hold_file)
        # Mounts come first: they are small, and a wrong address should not wait for the model.
        mounted = {}
        for path, uri in self.settings.mounts:
            log.info("pulling %s", uri)
            holding = model_weights(uri, progress, accept=lambda files, source: None)
            mounted[Path(path)] = await asyncio.to_thread(self._weights.enter_context, holding)
        log.info("pulling %s", self.settings.uri)
        holding = model_weights(self.settings.uri, progress, accept)
        weights = await asyncio.to_thread(self._weights.enter_context, holding)
        # An answer may be continued elsewhere only with the same adapters too.
        self._digest = "+".join(part.digest for part in (weights, *mounted.values()))
        if self.settings.link_dir:
            mounted[self.settings.link_dir] = weights
        link_all({target: part.folder for target, part in mounted.items()})
        self._enter("loading", f"into {self.engine.name}")
        return weights.folder / self.settings.subfolder

    async def _wait_as_spare(self, hold_file: Path) -> None:
        await asyncio.to_thread(import_client, self.settings.uri)
        while hold_file.exists():
            await asyncio.sleep(_HOLD_POLL_S)
        self._phase_began_s = time.monotonic()

    async def _drain_after(self, stop: asyncio.Event) -> None:
        await stop.wait()
        self._leaving.set()
        self._enter("draining", f"{self.running} request(s)")
        if self.running:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), self.settings.drain_timeout_s)

    def _enter(self, phase: Phase, detail: str = "") -> None:
        now_s = time.monotonic()
        if self.phase in ("pulling", "loading"):
            self.phase_seconds[self.phase] = now_s - self._phase_began_s
        self.phase, self._phase_began_s = phase, now_s
        if phase != "failed":  # whoever runs the replica reports that, once
            log.info("%s %s", phase, detail)

    @contextmanager
    def _slot(self, request: asyncio.Timeout) -> Iterator[None]:
        if self.phase != "ready":
            raise self._refusal(503, self.phase, self._cause)
        if self.running >= self.capacity or (self._saturated and self.running):
            raise self._refusal(429, "full")
        self._requests.add(request)
        self._idle.clear()
        try:
            yield
        finally:
            self._requests.remove(request)
            if not self.running:
                self._idle.set()

    def _refusal(self, status: int, state: str, cause: str = "") -> ApiError:
        self.refused += 1
        message = f"The replica has failed: {cause}" if cause else f"The replica is {state}."
        return ApiError(status, message, headers={REFUSED_HEADER: state, "retry-after": "1"})
