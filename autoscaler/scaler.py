"""One service's policy, and what has been learnt about the service."""

from dataclasses import replace

from autoscaler.fleet import ServiceState
from autoscaler.load import fill_in
from autoscaler.policy.observation import Decision, Observation, Traffic
from autoscaler.policy.policy import Policy

# After this long without a gateway's counters, the replicas' own counts stand in for them.
_SILENCE_S = 60


class Scaler:
    def __init__(self, first_start_s: float) -> None:
        self.decision: Decision | None = None
        self.traffic = Traffic()
        self._policy = Policy()
        self._start_s = first_start_s
        self._timed: set[str] | None = None  # the ready replicas whose start has been counted
        self._silent_since_s: float | None = None
        self._last: tuple[ServiceState, Observation] | None = None  # if all its load was read

    def decide(self, state: ServiceState, traffic: Traffic, whole: bool, now_s: float) -> Decision:
        # Most services of a large cluster are as they were a second ago.
        if whole and self._last and self._last[0] is state and self._last[1].traffic == traffic:
            seen = self._last[1]
        else:
            seen = self._observe(state, traffic, whole, now_s)
            self._last = (state, seen) if whole else None
        self.decision = self._policy(seen, now_s)
        if state.service.stopped:
            self.decision = Decision(0, "the service is stopped")
        return self.decision

    def _observe(
        self, state: ServiceState, traffic: Traffic, whole: bool, now_s: float
    ) -> Observation:
        scaling = state.service.scaling
        if state.ceiling is not None:
            low, high = (
                min(n, state.ceiling) for n in (scaling.min_replicas, scaling.max_replicas)
            )
            scaling = replace(scaling, min_replicas=low, max_replicas=high)
        if whole:
            self._silent_since_s = None
        else:
            if self._silent_since_s is None:
                self._silent_since_s = now_s
            traffic = fill_in(traffic, sum(replica.status.running for replica in state.replicas))
            if whole := now_s - self._silent_since_s > _SILENCE_S:
                # Requests that wait at a silent gateway can be seen only once a replica has them.
                low = min(max(1, scaling.min_replicas), scaling.max_replicas)
                scaling = replace(scaling, min_replicas=low)
        self.traffic = traffic
        ready = state.ready
        return Observation(
            scaling=scaling,
            traffic=traffic,
            size=state.size,
            ready=len(ready),
            start_s=self._learn_start_s(state),
            whole=whole,
            stalled=sum(replica.status.stalled for replica in ready),
        )

    def _learn_start_s(self, state: ServiceState) -> float:
        ready = state.ready
        if new := [r.start_s for r in ready if r.id not in (self._timed or ())]:
            latest_s = sum(new) / len(new)
            # The first start fills caches, so a quicker one after it is the better guide.
            quicker = self._timed is None or latest_s < self._start_s
            self._start_s = latest_s if quicker else (self._start_s + latest_s) / 2
            self._timed = {replica.id for replica in ready}
        return max([self._start_s, *(replica.start_s for replica in state.starting)])
