"""Times a replica's requests, from which the autoscaler learns what the replica can carry.

This is given the time and does no I/O, so the simulator runs it too.
"""

import re
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass

from serve.protocol import MAX_TIMINGS, QUEUED_HEADER, RequestTiming

# Autoscalers probe once a second and keep no cursor here, so a few missed probes lose nothing.
_REPORTED_FOR_S = 4
_SECONDS = re.compile(r"[0-9]{1,6}(\.[0-9]{1,9})?")


@dataclass(slots=True)
class Stopwatch:
    """The readings of a `TimingLog` at a request's admission and at its first token."""

    queued_s: float
    admitted_s: float
    request_seconds: float
    prefill_tokens: float
    first_token_s: float | None = None  # from the admission
    prefill_before_tokens: float = 0


class TimingLog:
    """Follows a replica's batch and prefill, and keeps the timings of its latest requests."""

    def __init__(self) -> None:
        self.prefill_tokens = 0.0  # the engine adds to this as it computes prompts
        self._running = 0
        self._request_seconds = 0.0  # the integral of `_running` over time
        self._counted_s = 0.0
        self._timings: deque[RequestTiming] = deque(maxlen=MAX_TIMINGS)

    def start(self, queued_s: float, now_s: float) -> Stopwatch:
        """Counts a request into the batch. `stop` must follow."""
        self._count(+1, now_s)
        return Stopwatch(queued_s, now_s, self._request_seconds, self.prefill_tokens)

    def mark_first_token(self, watch: Stopwatch, now_s: float) -> None:
        watch.first_token_s = now_s - watch.admitted_s
        watch.prefill_before_tokens = self.prefill_tokens - watch.prefill_tokens

    def stop(
        self,
        watch: Stopwatch,
        now_s: float,
        *,
        prompt_tokens: float,
        cached_tokens: float,
        output_tokens: float,
    ) -> RequestTiming:
        """Counts a request out of the batch, and returns its timing for `report`."""
        self._count(-1, now_s)
        total_s = now_s - watch.admitted_s
        prefill_tokens = self.prefill_tokens - watch.prefill_tokens
        return RequestTiming(
            ended_s=now_s,
            queued_s=watch.queued_s,
            first_token_s=watch.first_token_s,
            total_s=total_s,
            prompt_tokens=prompt_tokens,
            cached_tokens=cached_tokens,
            output_tokens=output_tokens,
            batch=(self._request_seconds - watch.request_seconds) / total_s if total_s else 1,
            prefill_before_tokens=watch.prefill_before_tokens,
            prefill_after_tokens=prefill_tokens - watch.prefill_before_tokens,
        )

    def report(self, timing: RequestTiming) -> None:
        self._timings.append(timing)

    def recent(self, now_s: float) -> tuple[RequestTiming, ...]:
        """Returns the reported timings of the last few seconds, oldest first."""
        while self._timings and self._timings[0].ended_s < now_s - _REPORTED_FOR_S:
            self._timings.popleft()
        return tuple(self._timings)

    def _count(self, change: int, now_s: float) -> None:
        self._request_seconds += self._running * (now_s - self._counted_s)
        self._counted_s = now_s
        self._running += change


def queued_s(headers: Mapping[str, str]) -> float:
    """Returns a request's time at the gateway. A gateway of the first release does not say."""
    text = headers.get(QUEUED_HEADER, "")
    return float(text) if _SECONDS.fullmatch(text) else 0.0
