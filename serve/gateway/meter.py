"""The counters that the autoscaler reads."""

from dataclasses import dataclass

from serve.protocol import LoadCounters


@dataclass(slots=True)
class Meter:
    clock_s: float
    arrivals: int = 0
    refusals: int = 0
    completions: int = 0
    service_seconds: float = 0.0
    running_seconds: float = 0.0
    waiting_seconds: float = 0.0
    running: int = 0
    waiting: int = 0

    def move(self, now_s: float, running: int, waiting: int) -> None:
        elapsed_s, self.clock_s = now_s - self.clock_s, now_s
        self.running_seconds += self.running * elapsed_s
        self.waiting_seconds += self.waiting * elapsed_s
        self.running += running
        self.waiting += waiting

    def read(self, now_s: float) -> LoadCounters:
        self.move(now_s, 0, 0)
        return LoadCounters(
            self.arrivals,
            self.refusals,
            self.completions,
            self.service_seconds,
            self.running_seconds,
            self.waiting_seconds,
            self.running,
            self.waiting,
        )
