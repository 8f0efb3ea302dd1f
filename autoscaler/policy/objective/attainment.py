"""Judges requests by an objective's limits, and keeps the share that met them."""

from collections import deque
from typing import NamedTuple

from autoscaler.policy.objective.config import CONFIG
from serve.protocol import RequestTiming


def tpot_s(timing: RequestTiming, presumed_first_token_s: float = 0) -> float:
    """Returns a request's mean time for each token after the first, or 0 if it had no more."""
    if timing.output_tokens < 2:
        return 0
    first_token_s = presumed_first_token_s if timing.first_token_s is None else timing.first_token_s
    return max(0, timing.total_s - first_token_s) / (timing.output_tokens - 1)


class Limits(NamedTuple):
    """The latencies that a request must be within. None is no limit."""

    ttft_s: float | None = None
    tpot_s: float | None = None

    def met_by(self, timing: RequestTiming, presumed_first_token_s: float) -> bool:
        """Judges a request as its user saw it, the wait at the gateway included."""
        first_token_s = timing.first_token_s
        if first_token_s is None:
            first_token_s = min(presumed_first_token_s, timing.total_s)
        if self.ttft_s and timing.queued_s + first_token_s > self.ttft_s:
            return False
        return not self.tpot_s or tpot_s(timing, first_token_s) <= self.tpot_s


def describe_unreachable(best: Limits) -> str:
    """Says what an idle replica achieves for each limit that is under that, or "" if none is."""
    named = zip(("the first token", "each later token"), best, strict=True)
    best_s = {what: latency_s for what, latency_s in named if latency_s}
    if not best_s:
        return ""
    takes = " and ".join(f"{s:.3g} s for {what}" for what, s in best_s.items())
    return (
        f"no number of replicas can meet the objective: an idle one takes {takes}, "
        f"so it scales for {CONFIG.relaxed_ratio:g} times that"
    )


class Attainment:
    """Counts the requests of the last few minutes, and those of them that missed the objective."""

    def __init__(self, *parts: "Attainment") -> None:
        """Begins with the requests that `parts` have counted."""
        counts = sorted(count for part in parts for count in part._counts)
        self._counts: deque[tuple[float, float, float]] = deque(counts)

    def add(self, requests: float, misses: float, now_s: float) -> None:
        if requests:
            self._counts.append((now_s, requests, misses))
        while self._counts and self._counts[0][0] < now_s - CONFIG.attainment_window_s:
            self._counts.popleft()

    @property
    def share(self) -> float | None:
        """The share that met it, or None without any request."""
        requests = sum(requests for _, requests, _ in self._counts)
        return 1 - sum(misses for _, _, misses in self._counts) / requests if requests else None
