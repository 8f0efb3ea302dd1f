"""Estimates how long a service's next replica will take to start."""

from autoscaler.fleets.interface import ServiceState

_MAX_START_S = 1800  # a start that takes longer has hung, and says nothing about the next


class StartTime:
    """Learns from the start times that replicas report, and from the starts in progress."""

    def __init__(self, guess_s: float) -> None:
        self._start_s = guess_s
        self._measured: set[str] = set()  # the replicas whose start has been counted
        # A replica of the first release reports no start time, so its start counts only if it was
        # watched. This holds how long each had been starting when it was last seen to be.
        self._watched_s: dict[str, float] = {}

    def take_estimate_of(self, other: "StartTime") -> None:
        self._start_s = other._start_s

    def estimate_s(self, state: ServiceState) -> float:
        """Returns the learnt start time, or longer if a start in progress has outlasted it."""
        new_starts_s = [
            start_s
            for replica in state.ready
            if replica.id not in self._measured
            and (start_s := replica.start_s or self._watched_s.get(replica.id))
        ]
        if new_starts_s:
            mean_s = min(sum(new_starts_s) / len(new_starts_s), _MAX_START_S)
            # The first start fills caches, so a quicker one after it is the better guide.
            if not self._measured or mean_s < self._start_s:
                self._start_s = mean_s
            else:
                self._start_s = (self._start_s + mean_s) / 2
            present = {replica.id for replica in state.replicas}
            self._measured = self._measured & present | {replica.id for replica in state.ready}
        # One that has reported its start time is past its start, even if its pod is not ready.
        self._watched_s = {
            replica.id: replica.start_s or self._watched_s.get(replica.id, 0)
            for replica in state.starting
            if replica.status.start_s is None
        }
        return min(max([self._start_s, *self._watched_s.values()]), _MAX_START_S)
