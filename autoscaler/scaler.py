"""One service's policy, and what has been learnt about the service."""

from collections.abc import Sequence
from dataclasses import replace

from autoscaler.fleets.interface import ServiceState
from autoscaler.load import fill_in
from autoscaler.policy.observation import Decision, Observation, Traffic
from autoscaler.policy.policy import Policy
from autoscaler.replica_plan import ReplicaInfo, running_size
from autoscaler.revisions import ServiceDecision

# After this long without a gateway's counters, the replicas' own counts stand in for them.
_SILENCE_S = 60


class RevisionScaler:
    def __init__(self, first_start_s: float) -> None:
        self.decision: Decision | None = None
        self.traffic = Traffic()
        self._policy = Policy()
        self._start_s = first_start_s
        self._timed: set[str] | None = None  # the ready replicas whose start has been counted
        self._silent_since_s: float | None = None
        self._last: tuple[ServiceState, Observation] | None = None  # if all its load was read

    def decide(
        self, state: ServiceState, traffic: Traffic, metrics_complete: bool, now_s: float
    ) -> Decision:
        # Most services of a large cluster are as they were a second ago.
        if (
            metrics_complete
            and self._last
            and self._last[0] is state
            and self._last[1].traffic == traffic
        ):
            seen = self._last[1]
        else:
            seen = self._observe(state, traffic, metrics_complete, now_s)
            self._last = (state, seen) if metrics_complete else None
        self.decision = self._policy(seen, now_s)
        if state.service.stopped:
            self.decision = Decision(0, "the service is stopped")
        return self.decision

    def _observe(
        self, state: ServiceState, traffic: Traffic, metrics_complete: bool, now_s: float
    ) -> Observation:
        scaling = state.service.scaling
        if state.ceiling is not None:
            low, high = (
                min(n, state.ceiling) for n in (scaling.min_replicas, scaling.max_replicas)
            )
            scaling = replace(scaling, min_replicas=low, max_replicas=high)
        if metrics_complete:
            self._silent_since_s = None
        else:
            if self._silent_since_s is None:
                self._silent_since_s = now_s
            traffic = fill_in(traffic, sum(replica.status.running for replica in state.replicas))
            if metrics_complete := now_s - self._silent_since_s > _SILENCE_S:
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
            metrics_complete=metrics_complete,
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


class ServiceScaler:
    def __init__(self, first_start_s: float) -> None:
        self.sizing: ServiceDecision | None = None
        self.last_change = Decision(-1, "")  # with the reason that it had then
        # It goes on during a split, so that a promotion or a rollback finds the right size.
        self.whole = RevisionScaler(first_start_s)
        self._first_start_s = first_start_s
        self._shares: tuple[RevisionScaler, RevisionScaler] | None = None

    def decide(
        self,
        state: ServiceState,
        traffic: Traffic,
        canary: Traffic,
        metrics_complete: bool,
        now_s: float,
    ) -> ServiceDecision:
        """`canary` is the part of `traffic` that was meant for the canary."""
        sizing = self._size(state, traffic, canary, metrics_complete, now_s)
        if sizing.total.replicas != self.last_change.replicas:
            self.last_change = sizing.total
        return sizing

    def _size(
        self,
        state: ServiceState,
        traffic: Traffic,
        canary: Traffic,
        metrics_complete: bool,
        now_s: float,
    ) -> ServiceDecision:
        decision, traffic_split = (
            self.whole.decide(state, traffic, metrics_complete, now_s),
            state.traffic_split,
        )
        if not traffic_split.canary:
            self.sizing, self._shares = ServiceDecision(decision), None
            return self.sizing
        self._shares = self._shares or (
            RevisionScaler(self._first_start_s),
            RevisionScaler(self._first_start_s),
        )

        def share(
            scaler: RevisionScaler,
            revision: str,
            replicas: Sequence[ReplicaInfo],
            low: int,
            load: Traffic,
        ) -> Decision:
            last = scaler.decision if state.is_leader else None
            scaling = replace(state.service.scaling, min_replicas=low)
            own = replace(
                state,
                service=replace(state.service, scaling=scaling),
                replicas=tuple(replicas),
                size=last.replicas if last else running_size(replicas, revision),
            )
            return scaler.decide(own, load, metrics_complete, now_s)

        low = state.service.scaling.min_replicas
        # A canary gets no requests until it works, so no load could bring it its first replica.
        canary_low = min(1, low) if traffic_split.canary_works else 1
        canaries = [
            replica for replica in state.replicas if replica.revision == traffic_split.canary
        ]
        rest = Traffic(*(max(0.0, both - its) for both, its in zip(traffic, canary, strict=True)))
        self.sizing = ServiceDecision(
            decision,
            share(
                self._shares[0],
                traffic_split.stable,
                traffic_split.stable_replicas(state.replicas),
                low,
                rest,
            ),
            share(self._shares[1], traffic_split.canary, canaries, canary_low, canary),
        )
        return self.sizing
