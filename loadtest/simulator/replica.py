"""Models a replica with continuous batching, at the speed of a latency profile.

Progress is counted in engine steps, each of which gives every decoding request one token. The
batch does not change between events, so any number of steps costs one multiplication.
"""

import heapq
import math
from collections import deque
from dataclasses import dataclass

from loadtest.simulator.prefixes import SimulatedPrefixCache
from loadtest.workload import ScheduledRequest
from serve.engines.profile import LatencyProfile
from serve.engines.timings import Stopwatch, TimingLog
from serve.gateway.fair_queue import QueuedRequest


@dataclass(slots=True, eq=False)
class SimulatedRequest:
    """A request between its arrival and its outcome."""

    scheduled: ScheduledRequest
    queued: QueuedRequest  # what the gateway's queue knows of it
    closed_loop: bool  # its client sends another when it ends
    first_token_at_s: float = 0.0
    cached_blocks: int = 0
    prefill_tokens: int = 0  # those of its prompt that were not in the prefix cache
    watch: Stopwatch | None = None  # on a replica that reports timings


class SimulatedReplica:
    """Prefills and decodes its requests. Call `advance` whenever `next_event_s` is reached."""

    def __init__(self, id: str, profile: LatencyProfile, created_s: float) -> None:
        self.id, self.created_s = id, created_s
        self.ready = self.draining = self.stalled = False
        self.running = 0
        self.timings: TimingLog | None = None  # only a latency objective is worth their cost
        self.next_event_s = math.inf
        self._profile = profile
        self._free_tokens = profile.memory_tokens  # of its KV cache
        self._prefix_cache = SimulatedPrefixCache(profile.memory_tokens)
        self._awaiting_prefill: deque[SimulatedRequest] = deque()
        self._prefilling: list[SimulatedRequest] = []
        # A heap, ordered by each request's last step.
        self._decoding: list[tuple[float, int, SimulatedRequest]] = []
        self._steps = 0.0
        self._scheduled_s = 0.0  # when the batch last changed

    def admit(self, request: SimulatedRequest, now_s: float) -> bool:
        """Accepts a request, or returns False if the KV cache is full, as a real replica does."""
        scheduled = request.scheduled
        tokens = scheduled.prompt_tokens + scheduled.output_tokens
        if tokens > self._free_tokens:
            return False
        self._free_tokens -= tokens
        self.running += 1
        request.prefill_tokens = scheduled.prompt_tokens
        if scheduled.blocks:
            request.cached_blocks = self._prefix_cache.add(scheduled)
            cached_tokens = request.cached_blocks * scheduled.block_tokens
            request.prefill_tokens = max(1, scheduled.prompt_tokens - cached_tokens)
        if self.timings:
            request.watch = self.timings.start(now_s - scheduled.at_s, now_s)
        self._awaiting_prefill.append(request)
        if not self._prefilling:
            if self._decoding:  # the step under way ends first
                step_s = self._profile.step_time_s(len(self._decoding), 0)
                steps = math.ceil((now_s - self._scheduled_s) / step_s)
                self._steps += steps
                now_s = self._scheduled_s + steps * step_s
            self._schedule(now_s)
        return True

    def advance(self) -> list[SimulatedRequest]:
        """Moves to `next_event_s`, and returns the requests that finish then."""
        now_s, decoding = self.next_event_s, self._decoding
        if self._prefilling:
            if self.timings:
                self._time_first_tokens(self.timings, now_s)
            for request in self._prefilling:
                request.first_token_at_s = now_s
                request.queued.prefill_done()
                last_step = self._steps + request.scheduled.output_tokens - 1
                heapq.heappush(decoding, (last_step, request.queued.number, request))
            self._prefilling = []
        else:
            self._steps = decoding[0][0]
        finished = []
        while decoding and decoding[0][0] <= self._steps:
            _, _, request = heapq.heappop(decoding)
            self._free_tokens += request.scheduled.prompt_tokens + request.scheduled.output_tokens
            finished.append(request)
        self.running -= len(finished)
        if self.timings:
            _report_timings(self.timings, finished, now_s)
        self._schedule(now_s)
        return finished

    def _time_first_tokens(self, timings: TimingLog, now_s: float) -> None:
        timings.prefill_tokens += sum(request.prefill_tokens for request in self._prefilling)
        for request in self._prefilling:
            assert request.watch
            timings.mark_first_token(request.watch, now_s)

    def _schedule(self, now_s: float) -> None:
        """Sets the next event: the end of a prefill if one waits, or else of the next request."""
        profile, waiting, decoding = self._profile, self._awaiting_prefill, self._decoding
        self._scheduled_s = now_s
        if waiting:
            tokens = 0
            while waiting and (
                not tokens or tokens + waiting[0].prefill_tokens <= profile.prompt_tokens_per_step
            ):
                tokens += waiting[0].prefill_tokens
                self._prefilling.append(waiting.popleft())
            steps = math.ceil(tokens / profile.prompt_tokens_per_step)
            step_s = profile.step_time_s(len(decoding) + len(self._prefilling), 0)
            self._steps += steps
            self.next_event_s = now_s + steps * step_s + tokens * profile.prompt_token_s
        elif decoding:
            step_s = profile.step_time_s(len(decoding), 0)
            self.next_event_s = now_s + (decoding[0][0] - self._steps) * step_s
        else:
            self.next_event_s = math.inf


def _report_timings(timings: TimingLog, finished: list[SimulatedRequest], now_s: float) -> None:
    for request in finished:
        assert request.watch
        scheduled = request.scheduled
        timing = timings.stop(
            request.watch,
            now_s,
            prompt_tokens=scheduled.prompt_tokens,
            cached_tokens=scheduled.prompt_tokens - request.prefill_tokens,
            output_tokens=scheduled.output_tokens,
        )
        timings.report(timing)
