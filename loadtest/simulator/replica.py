"""A replica that batches, at the pace of a latency profile.

Between events the batch does not change, so any number of steps is one multiplication. Progress
is counted in steps: each gives every generating request one token.
"""

import heapq
import math
from collections import deque
from dataclasses import dataclass

from loadtest.simulator.prefixes import PrefixCache
from loadtest.workload import BLOCK_TOKENS, ScheduledRequest
from serve.engines.profile import LatencyProfile
from serve.gateway.fair_queue import QueuedRequest


@dataclass(slots=True, eq=False)
class RunningRequest:
    request: ScheduledRequest
    ticket: QueuedRequest
    first_token_at_s: float = 0.0
    cached_blocks: int = 0
    unread_tokens: int = 0


class ModelledReplica:
    def __init__(self, id: str, profile: LatencyProfile, born_s: float, ready_s: float) -> None:
        self.id, self.born_s, self.ready_s = id, born_s, ready_s
        self.draining = False
        self.jobs = 0
        self.next_s = math.inf  # when `advance` is next due
        self._profile = profile
        self._free_tokens = profile.memory_tokens
        self._cache = PrefixCache(profile.memory_tokens)
        self._unread: deque[RunningRequest] = deque()
        self._reading: list[RunningRequest] = []
        self._generating: list[
            tuple[float, int, RunningRequest]
        ] = []  # a heap, by the step that ends each
        self._steps = self._counted_s = 0.0

    def admit(self, job: RunningRequest, now_s: float) -> bool:
        """False when its memory is full, as a real replica refuses."""
        tokens = job.request.prompt_tokens + job.request.output_tokens
        if tokens > self._free_tokens:
            return False
        self._free_tokens -= tokens
        self.jobs += 1
        job.unread_tokens = job.request.prompt_tokens
        if job.request.blocks:
            job.cached_blocks = self._cache.read(job.request.blocks)
            job.unread_tokens = max(1, job.unread_tokens - job.cached_blocks * BLOCK_TOKENS)
        self._unread.append(job)
        if not self._reading:
            if self._generating:  # the step under way ends first
                step_s = self._profile.step_time_s(len(self._generating), 0)
                steps = math.ceil((now_s - self._counted_s) / step_s)
                self._steps, now_s = self._steps + steps, self._counted_s + steps * step_s
            self._plan(now_s)
        return True

    def advance(self) -> list[RunningRequest]:
        """Moves to `next_s`, and returns the jobs that are finished then."""
        now_s, generating = self.next_s, self._generating
        if self._reading:
            for job in self._reading:
                job.first_token_at_s = now_s
                job.ticket.prefill_done()
                last_step = self._steps + job.request.output_tokens - 1
                heapq.heappush(generating, (last_step, job.ticket.number, job))
            self._reading = []
        else:
            self._steps = generating[0][0]
        finished = []
        while generating and generating[0][0] <= self._steps:
            job = heapq.heappop(generating)[2]
            self._free_tokens += job.request.prompt_tokens + job.request.output_tokens
            finished.append(job)
        self.jobs -= len(finished)
        self._plan(now_s)
        return finished

    def _plan(self, now_s: float) -> None:
        profile, unread, generating = self._profile, self._unread, self._generating
        self._counted_s = now_s
        if unread:
            tokens = 0
            while unread and (
                not tokens or tokens + unread[0].unread_tokens <= profile.prompt_tokens_per_step
            ):
                tokens += unread[0].unread_tokens
                self._reading.append(unread.popleft())
            steps = math.ceil(tokens / profile.prompt_tokens_per_step)
            step_s = profile.step_time_s(len(generating) + len(self._reading), 0)
            self._steps += steps
            self.next_s = now_s + steps * step_s + tokens * profile.prompt_token_s
        elif generating:
            step_s = profile.step_time_s(len(generating), 0)
            self.next_s = now_s + (generating[0][0] - self._steps) * step_s
        else:
            self.next_s = math.inf
