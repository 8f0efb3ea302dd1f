"""Splits a service's requests between its stable revision and its canary, and counts each part."""

from dataclasses import dataclass, field

from serve.gateway.fair_queue import FairQueue
from serve.protocol import LoadCounters

_DUE_STRIDE = 61  # near 100 over the golden ratio, and coprime to 100


class CanaryTurns:
    """Gives the canary one request for every 100 of credit, at a point that moves each time.

    At a fixed point, a client that sends two kinds of request in turn could have all of one kind
    go to the canary, and the revisions could not be compared.
    """

    def __init__(self) -> None:
        self._credit = 0  # in percent of a request
        self._due = 100  # the credit at which the canary gets its next request

    def is_next(self, canary_percent: int) -> bool:
        """Counts one request, and returns whether it is the canary's."""
        self._credit += canary_percent
        if self._credit < self._due:
            return False
        self._credit -= 100
        self._due = (self._due + _DUE_STRIDE - 1) % 100 + 1
        return True


@dataclass(slots=True)
class TrafficShare:
    """The stable revision's or the canary's share of a service: its queue and its load counters."""

    updated_s: float
    queue: FairQueue = field(default_factory=FairQueue)
    arrivals: int = 0
    refusals: int = 0
    failures: int = 0
    completions: int = 0
    service_seconds: float = 0.0
    running_seconds: float = 0.0
    waiting_seconds: float = 0.0
    running: int = 0
    waiting: int = 0

    def count(self, now_s: float, *, running: int = 0, waiting: int = 0) -> None:
        """Adds the request-seconds since the last call, then changes the gauges by these amounts.

        The autoscaler thus sees even a request that came and went between two of its readings.
        """
        elapsed_s = now_s - self.updated_s
        self.updated_s = now_s
        self.running_seconds += self.running * elapsed_s
        self.waiting_seconds += self.waiting * elapsed_s
        self.running += running
        self.waiting += waiting

    def load(self, now_s: float) -> LoadCounters:
        self.count(now_s)
        return LoadCounters(
            arrivals=self.arrivals,
            refusals=self.refusals,
            failures=self.failures,
            completions=self.completions,
            service_seconds=self.service_seconds,
            running_seconds=self.running_seconds,
            waiting_seconds=self.waiting_seconds,
            running=self.running,
            waiting=self.waiting,
        )
