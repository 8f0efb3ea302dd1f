"""Takes a replica through its phases: pulling, loading, ready, and draining or failed."""

import asyncio
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from headrace_core.cpus import available_cpus
from headrace_core.errors import HeadraceError
from manifests.names import SIBLING_PORT
from serve.api.errors import ApiError
from serve.api.request_context import RequestContext
from serve.engines.compile_cache import CompileCache, CompilingEngine
from serve.engines.engine import Engine
from serve.protocol import (
    ISOLATE_HEADER,
    MAX_REPORTED,
    REFUSED_HEADER,
    RESERVED_HEADER,
    RESUMABLE_HEADER,
    Phase,
    ReplicaStatus,
)
from serve.replica.key_guard import refuse_key_in_config
from serve.replica.model_digest import model_digest
from serve.replica.settings import ReplicaSettings
from serve.replica.siblings.sharing import Sharing
from serve.replica.start_timer import StartTimer
from serve.replica.stop_order import StopOrder
from serve.replica.watchdog import Watchdog
from serve.replica.weights import ReplicaWeights
from serve.weights.fetch import import_client

log = logging.getLogger(__name__)
_STATS_INTERVAL_S = 0.5
_HOLD_FILE_POLL_S = 0.02
_DRAIN_START_TIMEOUT_S = 10
_GIVING_CPU_SHARE = 0.04


class Replica:
    """Pulls the weights, loads and monitors the engine, admits requests, and drains them."""

    loads_model = True

    def __init__(self, engine: Engine, settings: ReplicaSettings) -> None:
        self.engine = engine
        self.settings = settings
        self.phase: Phase = "pulling" if engine.needs_weights else "loading"
        self.phase_seconds: dict[Phase, float] = {}  # how long each phase of the start took
        self.waiting = 0
        self.refused = 0
        self._requests: dict[asyncio.Timeout, None] = {}  # expiring one aborts its request
        self._phase_start_s = time.monotonic()
        self._timer = StartTimer(settings.launched_s)
        self._start_s: float | None = None
        self._model_digest = self._failure_cause = ""
        self._saturated = False
        self._isolating_until_s = 0.0
        self._idle = asyncio.Event()
        self._drain_started = asyncio.Event()
        self._stopped = asyncio.Event()
        self.stop_order = StopOrder()
        self._watchdog = Watchdog(settings.hang_timeout_s)
        self.sharing: Sharing | None = None
        if settings.sibling_host and engine.needs_weights:
            # A step on the CPU waits for its slowest thread, so there the share is of one core.
            cpus = _GIVING_CPU_SHARE * (1 if settings.model_on_cpu else available_cpus())
            address = settings.sibling_host, SIBLING_PORT
            self.sharing = Sharing(address, min(1, cpus), lambda: self.running > 0)
        self._weights = ReplicaWeights(
            engine, settings, self.sharing, lambda: self.phase == "pulling", self.loads_model
        )

    @property
    def running(self) -> int:
        return len(self._requests)

    @property
    def capacity(self) -> int:
        return min(self.settings.max_concurrency or self.engine.capacity, self.engine.capacity)

    def status(self) -> ReplicaStatus:
        weights, wait, sharing = self._weights, self._weights.wait, self.sharing
        return ReplicaStatus(
            phase=self.phase,
            engine=self.engine.name,
            served_name=self.settings.served_name,
            adapters=self.engine.adapters,
            pulled_bytes=weights.pulled_bytes,
            total_bytes=weights.total_bytes,
            sibling_bytes=sharing.taken_bytes if sharing else 0,
            siblings_version=sharing.version if sharing else None,
            verified=weights.verified,
            pull_wait=wait.cause if wait else "",
            pull_wait_s=round(wait.waited_s) if wait else 0,
            weights_digest=weights.digest,
            model_digest=self._model_digest,
            chat=self.engine.chat,
            capacity=self.capacity,
            running=self.running,
            stalled=self._watchdog.stalled,
            cause=self._failure_cause,
            notes=tuple(self.engine.notes),
            start_s=self._start_s,
            start_times=self._timer.times(),
            context_tokens=int(min(self.engine.context_tokens, MAX_REPORTED)),
            kv_cache_tokens=min(self.engine.kv_cache_tokens, MAX_REPORTED),
        )

    async def handle(self, ctx: RequestContext) -> None:
        """Admits one inference request, and has the engine answer it."""
        try:
            async with asyncio.timeout(None) as abort:
                with self._admit(abort, ctx.headers), self._isolate(ctx.headers) as is_suspect:
                    # It would otherwise be blamed for a crash that came before it.
                    if is_suspect and await self.has_crashed():
                        raise self._refuse(503, "down")
                    # A gateway adds to a body, most of all when it resumes a stream.
                    factor = 2 if RESUMABLE_HEADER in ctx.headers else 1
                    await ctx.read_body(factor * ctx.api.max_body_bytes)
                    await self.engine.respond(ctx)
        except TimeoutError:
            cause = self._failure_cause or "its drain timed out"
            raise ApiError(503, f"The replica stopped before it had answered: {cause}") from None

    async def has_crashed(self) -> bool:
        """Returns whether the replica has failed, or its engine has died and it is about to."""
        if self.phase == "failed":
            return True
        return (
            self.phase in ("ready", "draining")
            and self._start_s is not None
            and not await self.engine.is_alive()
        )

    async def run(self, stop: asyncio.Event) -> None:
        """Starts the engine, and serves until `stop` is set and requests have drained.

        Raises if the start fails, or if the engine dies or hangs.
        """
        monitor = asyncio.create_task(self._start_and_monitor())
        drain = asyncio.create_task(self._drain_after(stop))
        try:
            done, _ = await asyncio.wait([monitor, drain], return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        except Exception as error:
            self._failure_cause = str(error)
            self._set_phase("failed")
            raise
        finally:
            monitor.cancel()
            drain.cancel()
            for abort in self._requests:
                abort.reschedule(0)
            self._stopped.set()
            await self.engine.stop()  # only now, since vLLM aborts its streams on SIGTERM
            if self.sharing:
                await asyncio.to_thread(self.sharing.close)
            self._weights.unpin()

    async def wait_until_drained(self) -> None:
        """Waits for the drain to end. Gives up if none begins, as when one container restarts."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._drain_started.wait(), _DRAIN_START_TIMEOUT_S)
            await self._stopped.wait()

    async def _start_and_monitor(self) -> None:
        for note in self.engine.notes:
            log.warning("%s", note)
        folder, _ = await asyncio.gather(self._pull(), self.engine.prepare())
        refuse_key_in_config(self.settings.engine_args)  # only now: it may be among the weights
        settings = self.settings
        weights = f"{self._weights.digest or settings.uri}/{settings.subfolder}{settings.images}"
        self._model_digest = model_digest(self.engine.name, weights, settings.engine_args)
        compile_cache = await self._open_compile_cache(weights)
        await self._load(folder)
        if compile_cache and self.sharing:
            self.sharing.offer_compile_cache(compile_cache)
        self._timer.begin(None)
        if self.phase == "loading":  # a drain may have begun meanwhile
            self._start_s = self._timer.own_s
            self._set_phase("ready")
        while True:
            stats = await self.engine.stats()
            self.waiting, self._saturated = stats.waiting, stats.saturated
            self._watchdog.observe(stats, time.monotonic())
            if self._watchdog.hung:
                raise HeadraceError(
                    f"the engine made no progress for {self._watchdog.timeout_s:g} s"
                )
            await asyncio.sleep(_STATS_INTERVAL_S)

    async def _open_compile_cache(self, weights: str) -> CompileCache | None:
        """Has an engine that compiles use the cache for these weights, with a sibling's entries."""
        if not isinstance(self.engine, CompilingEngine):
            return None
        self.engine.on_warm_up = partial(self._timer.begin, "warm_up_s")
        cache = await asyncio.to_thread(self.engine.use_compile_cache, weights)
        if self.sharing:
            await asyncio.to_thread(self.sharing.take_compile_cache, cache)
        return cache

    async def _load(self, folder: Path) -> None:
        """Loads the engine. `GangReplica` overrides this to wait for the other ranks first."""
        await self.engine.load(folder)

    async def _pull(self) -> Path:
        """Pulls the mounts and the weights, and returns the model's folder."""
        if not self.engine.needs_weights:
            return Path()
        if self.settings.hold_file:
            await self._wait_as_spare(self.settings.hold_file)
        self._timer.begin("pull_s")
        folder = await self._weights.pull()
        self._timer.begin("load_s")
        self._set_phase("loading", f"into {self.engine.name}")
        return folder

    async def _wait_as_spare(self, hold_file: Path) -> None:
        """Imports the store's client, and waits until the autoscaler deletes the hold file."""
        await asyncio.to_thread(import_client, self.settings.uri)
        while hold_file.exists():
            await asyncio.sleep(_HOLD_FILE_POLL_S)
        self._phase_start_s = time.monotonic()
        self._timer = StartTimer(self._phase_start_s)

    async def _drain_after(self, stop: asyncio.Event) -> None:
        """Waits for `stop`, for any successor, and then up to the drain timeout for requests."""
        await stop.wait()
        self._drain_started.set()
        if self.phase == "ready":
            await self.stop_order.wait_until_drain()
        self._set_phase("draining", f"{self.running} request(s)")
        if self.running:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), self.settings.drain_timeout_s)

    def _set_phase(self, phase: Phase, detail: str = "") -> None:
        now_s = time.monotonic()
        if self.phase in ("pulling", "loading"):
            self.phase_seconds[self.phase] = now_s - self._phase_start_s
        self.phase, self._phase_start_s = phase, now_s
        if phase != "failed":  # the caller of `run` reports a failure
            log.info("%s %s", phase, detail)

    @contextmanager
    def _admit(self, abort: asyncio.Timeout, headers: Mapping[str, str]) -> Iterator[None]:
        """Counts a request as running, or refuses it so that the gateway tries another replica."""
        # While it has requests of its own to finish, it may be the last that can resume a stream.
        may_resume = self.phase == "draining" and self.running and not self._stopped.is_set()
        if self.phase != "ready" and not (
            may_resume and headers.get(RESUMABLE_HEADER) == "continue"
        ):
            raise self._refuse(503, self.phase, self._failure_cause)
        slots = max(1, self.capacity - _number(headers, RESERVED_HEADER))
        if self.running >= slots or (self._saturated and self.running):
            raise self._refuse(429, "full")
        self._requests[abort] = None
        self._idle.clear()
        try:
            yield
        finally:
            del self._requests[abort]
            if not self.running:
                self._idle.set()

    @contextmanager
    def _isolate(self, headers: Mapping[str, str]) -> Iterator[bool]:
        """Yields whether a request is a suspect of a crash, and refuses it if another is here."""
        isolation_s = _number(headers, ISOLATE_HEADER) / 1000
        if not isolation_s:
            yield False
            return
        now_s = asyncio.get_running_loop().time()
        if now_s < self._isolating_until_s:
            raise self._refuse(429, "isolating")
        self._isolating_until_s = until_s = now_s + isolation_s
        try:
            yield True
        finally:
            if self._isolating_until_s == until_s:  # or else another has come since its time ended
                self._isolating_until_s = 0.0

    def _refuse(self, status: int, reason: str, cause: str = "") -> ApiError:
        """Counts a refusal, and returns its error."""
        self.refused += 1
        message = f"The replica has failed: {cause}" if cause else f"The replica is {reason}."
        return ApiError(status, message, headers={REFUSED_HEADER: reason, "retry-after": "1"})


def _number(headers: Mapping[str, str], name: str) -> int:
    """Returns a header's value as a whole number, or 0 if it is none."""
    value = headers.get(name, "")
    return int(value[:9]) if value.isdecimal() else 0
