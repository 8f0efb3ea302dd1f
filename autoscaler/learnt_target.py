"""Turns a service's latency objective into the concurrency target that the policy is given."""

import math
from dataclasses import replace

from autoscaler.fleets.interface import ServiceState
from autoscaler.policy.objective.attainment import Attainment
from autoscaler.policy.objective.config import CONFIG
from autoscaler.policy.objective.learner import CapacityLearner, FleetReading
from autoscaler.policy.objective.learnt import objective_terms
from autoscaler.policy.observation import Traffic
from manifests.spec import Scaling
from serve.protocol import RequestTiming


class LearntTarget:
    """Feeds the replicas' timings to a learner, and says when its learning is to be stored."""

    def __init__(self, state: ServiceState) -> None:
        self.learner = CapacityLearner(learnt_revision(state), state.service.scaling, state.learnt)
        self.stored = state.learnt  # what the fleet holds, or is to hold
        self._terms = objective_terms(state.service.scaling)
        self._check_store_at_s = self._stored_s = -math.inf
        self._recent_stores = 0
        self._last_ended_s: dict[str, float] = {}  # by replica, of the timings already read
        self._busy_since_s: float | None = None

    def learn(
        self, state: ServiceState, traffic: Traffic, max_replicas: int, start_s: float, now_s: float
    ) -> None:
        """Learns from the state of a service, or of one share of it. Call it once a second."""
        self._follow_changes(state)
        self.learner.observe(self._read(state, traffic, start_s), max_replicas, now_s)
        if state.is_leader and now_s >= self._check_store_at_s:
            self._check_store(now_s)

    def count_requests_of(self, other: "LearntTarget") -> None:
        """Takes the requests of the other share of a split that has ended into the attainment."""
        self.learner.attainment = Attainment(self.learner.attainment, other.learner.attainment)
        self._last_ended_s |= other._last_ended_s

    def apply(
        self, scaling: Scaling, state: ServiceState, traffic: Traffic, now_s: float
    ) -> Scaling:
        """Returns `scaling` with the target to scale by."""
        capacity = self.learner.capacity or self._presumed_capacity(state, traffic, now_s)
        if self.learner.only_lone_requests:  # or the first real load would take the maximum
            capacity = None
        if not capacity:
            return scaling
        if scaling.objective and scaling.objective.target_is_ceiling and scaling.metric != "rps":
            capacity = min(capacity, scaling.target)  # an edit holds before the next update
        return replace(scaling, metric="concurrency", target=capacity)

    def _follow_changes(self, state: ServiceState) -> None:
        """Starts anew after a rollout or an edit. A standby takes up what the leader has stored."""
        revision, terms = learnt_revision(state), objective_terms(state.service.scaling)
        if (revision, terms) != (self.learner.revision, self._terms):
            learnt = self.learner.learnt() or self.stored
            self.learner = CapacityLearner(revision, state.service.scaling, learnt)
            self._terms, self._check_store_at_s, self._recent_stores = terms, -math.inf, 0
        if not state.is_leader and state.learnt != self.stored:
            self.stored = state.learnt
            if state.learnt:
                self.learner.restore(state.learnt)

    def _check_store(self, now_s: float) -> None:
        """Stores a change at once, but ever less often while changes keep coming."""
        learnt = self.learner.learnt()
        if not learnt:
            return
        wait_s = CONFIG.update_every_s
        if learnt.is_worth_storing_over(self.stored):
            if now_s - self._stored_s > 2 * CONFIG.store_backoff.max_s:
                self._recent_stores = 0
            self._recent_stores += 1
            self.stored, self._stored_s = learnt, now_s
            wait_s = CONFIG.store_backoff.delay_s(self._recent_stores)
        self._check_store_at_s = now_s + wait_s

    def _read(self, state: ServiceState, traffic: Traffic, start_s: float) -> FleetReading:
        """Builds the learner's input. A replica repeats its timings for some seconds."""
        timings: list[RequestTiming] = []
        other_timings: list[RequestTiming] = []
        read_until_s, self._last_ended_s = self._last_ended_s, {}
        for replica in state.replicas:
            if reported := replica.status.timings:
                since_s = read_until_s.get(replica.id, -math.inf)
                self._last_ended_s[replica.id] = reported[-1].ended_s
                new = timings if replica.revision == self.learner.revision else other_timings
                new += [timing for timing in reported if timing.ended_s > since_s]
        own = [
            r.status
            for r in state.replicas
            if r.revision == self.learner.revision and r.status.timings
        ]
        draining = sum(replica.status.running for replica in state.replicas if replica.draining)
        return FleetReading(
            timings=timings,
            other_timings=other_timings,
            arrivals_per_s=traffic.arrivals_per_s,
            running=max(0, traffic.mean_running - draining),
            waiting=traffic.mean_waiting,
            refusals_per_s=traffic.refusals_per_s,
            failures_per_s=traffic.failures_per_s,
            ready=sum(not replica.status.stalled for replica in state.ready),
            starting=len(state.starting),
            start_s=start_s,
            slots=min((status.capacity for status in own), default=0),
            kv_cache_tokens=min((status.kv_cache_tokens for status in own), default=0),
        )

    def _presumed_capacity(
        self, state: ServiceState, traffic: Traffic, now_s: float
    ) -> float | None:
        """Returns the replicas' present load while the first timings are awaited, if it is higher.

        The default target would multiply a fleet that carries its load well.
        """
        scaling = state.service.scaling
        # A replica that reports no start time is of the first release, and will send no timings.
        if not traffic.mean_running or all(r.status.start_s is None for r in state.ready):
            return None
        if self._busy_since_s is None:
            self._busy_since_s = now_s
        batch = max(traffic.mean_running, traffic.running) / len(state.ready)
        is_early = now_s - self._busy_since_s < CONFIG.first_fit_wait_s
        return batch if is_early and scaling.metric != "rps" and batch > scaling.target else None


def learnt_revision(state: ServiceState) -> str:
    """Returns the revision whose capacity is learnt: the last one to have been rolled out."""
    return state.traffic_split.history.rolled_out or state.traffic_split.latest
