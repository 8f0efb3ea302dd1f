"""Estimates a service's demand: the first stage of a decision.

The requests in flight are a poor guide, since under overload they grow without bound. So demand
is the offered load: the arrival rate times the service time at the target (Little's law). Refused
requests are arrivals too. Only in a closed loop, where overload lowers the arrival rate, is the
concurrency itself the demand.
"""

import math
from typing import Literal, NamedTuple

from autoscaler.policy.closed_loop import LevelDetector
from autoscaler.policy.config import PolicyConfig
from autoscaler.policy.history import Extremes, Series
from autoscaler.policy.observation import Observation
from autoscaler.policy.service_time import ServiceTime

Source = Literal["idle", "offered load", "closed loop", "concurrency", "request rate"]


class Demand(NamedTuple):
    """A service's load, in the unit of its target: requests at once, or requests a second."""

    source: Source
    per_replica: float  # the load that one replica is to carry; as a rule, the target
    load: float = 0
    low: float = 0  # the load is surely between `low` and `high`
    high: float = 0
    ceiling: float = math.inf  # no scale-up is for more than this, such as the requests in flight
    service_s: float = 0  # at the target
    backlog: float = 0  # the requests that would be waiting after one start, were none added now
    backlog_replicas: float = 0  # those that carry the load and drain that backlog
    burst_share: float = 1  # the share of a load's replicas that could absorb it for a while


class DemandEstimator:
    """Keeps one service's recent traffic, and estimates its demand."""

    def __init__(self, config: PolicyConfig) -> None:
        self.idle_s = 0.0  # how long no request has been seen
        self._config = config
        history_s = config.spans[-1].seconds
        self._offered, self._sizes = Series(history_s), Series(history_s)
        self._arrivals, self._running = Series(history_s), Extremes(history_s)
        self._level = LevelDetector(config, self._arrivals)
        self._service_time = ServiceTime(config)
        self._last_s: float | None = None
        self._queued_for_s = 0.0
        self._seen_limit, self._seen_limit_until_s = math.inf, -math.inf

    def estimate(self, observation: Observation, now_s: float) -> Demand:
        """Records one tick, and returns the demand."""
        self._record(observation, now_s)
        config, scaling = self._config, observation.scaling
        limit = self._concurrency_limit(observation, now_s)
        by_rate = scaling.metric == "rps"
        burst_share = 1 if by_rate else self._burst_share(scaling.target, limit)
        hold_s = scaling.window_s or config.hold_for_s(observation.start_s)
        if self.idle_s >= min(self._rare_level_s, hold_s):
            return Demand("idle", scaling.target, burst_share=burst_share)
        if by_rate:
            return Demand("request rate", scaling.target, *self._bounds(self._arrivals, 1))
        blind_ceiling = config.max_blind_growth * max(1, observation.ready) * scaling.target
        return self._closed_loop(observation, blind_ceiling, burst_share, now_s) or self._open_loop(
            observation, limit, blind_ceiling, burst_share
        )

    @property
    def _rare_level_s(self) -> float:
        """Returns how long concurrency must last to prove anything without completions."""
        config = self._config
        span_s = config.rare_level_service_times * self._service_time.recent_s
        return min(max(config.rare_level_s, span_s), config.max_level_s)

    def _open_loop(
        self, observation: Observation, limit: float, blind_ceiling: float, burst_share: float
    ) -> Demand:
        """Returns the offered load, with the backlog."""
        config, service_time = self._config, self._service_time
        traffic, target = observation.traffic, observation.scaling.target
        service_s = service_time.at_s(target)
        load, low, high = self._bounds(self._offered, service_s)
        fewest, most = self._running.within(self._rare_level_s)
        if fewest > config.unexplained_factor * high:
            # The arrivals do not account for what runs: requests have become longer than any that
            # has finished, or they come through a gateway that cannot be read.
            return Demand("concurrency", target, fewest, fewest, most, blind_ceiling)
        # Few arrivals, as of very long requests, bound the load less than the concurrency does.
        high = max(low, min(high, self._level.busiest() * service_s / service_time.at_s(1)))
        # A closed loop's readings waver on a busy machine, and its arrivals understate its clients.
        high = max(high, self._level.remaining_clients)

        ceiling = traffic.running + traffic.waiting + traffic.refusals_per_s * service_s
        rate = min(load, ceiling) / service_s
        backlog, backlog_replicas = self._backlog(observation, rate, limit)
        if not service_time.recent_s:
            ceiling = min(ceiling, blind_ceiling)
            backlog_replicas = min(backlog_replicas, blind_ceiling / target)
        per_replica = target
        if limit < target:  # replicas are full before they reach the target
            per_replica = service_time.rate_at(config.burst_limit_share * limit) * service_s
        return Demand(
            source="offered load",
            per_replica=per_replica,
            load=load,
            low=low,
            high=high,
            ceiling=ceiling,
            service_s=service_s,
            backlog=backlog,
            backlog_replicas=backlog_replicas,
            burst_share=burst_share,
        )

    def _record(self, observation: Observation, now_s: float) -> None:
        traffic, scaling = observation.traffic, observation.scaling
        elapsed_s = 1.0 if self._last_s is None else now_s - self._last_s
        self._last_s = now_s
        self.idle_s = 0 if any(traffic) else self.idle_s + elapsed_s
        self._queued_for_s = self._queued_for_s + elapsed_s if traffic.waiting else 0
        self._service_time.add(observation, elapsed_s)
        service_s = self._service_time.at_s(scaling.target)
        batch = traffic.mean_running / max(1, observation.ready)
        self._offered.add(traffic.arrivals_per_s * service_s, now_s)
        self._arrivals.add(traffic.arrivals_per_s, now_s)
        self._level.add(observation, elapsed_s, now_s)
        # What would run at the target. While a queue drains, that says nothing of the demand.
        overload = max(1, self._service_time.at_s(batch) / service_s)
        self._running.add(0 if traffic.mean_waiting else traffic.mean_running / overload, now_s)
        self._sizes.add(observation.size - observation.stalled, now_s)

    def _bounds(self, loads: Series, per_request: float) -> tuple[float, float, float]:
        """Returns the load, and its lower and upper bound. One arrival adds `per_request` to it.

        Each span's mean bounds the load. Longer spans narrow the bounds until one contradicts
        them, which means that the load changed within that span.
        """
        load, low, high = 0.0, 0.0, math.inf
        known_s = loads.known_s
        for span_s, errors_below, errors_above in self._config.spans:
            mean, variance = loads.mean_and_variance(span_s)
            one_request = per_request / min(span_s, known_s)
            # Arrivals vary at least as Poisson's do. One large batch varies so much more that it
            # proves no rate.
            error = math.sqrt(max(variance, mean * one_request, 0))
            span_low = mean - errors_below * error
            # The last term keeps a span without arrivals from proving that there is no load.
            span_high = mean + errors_above * error + errors_above**2 / 2 * one_request
            if span_low > high or span_high < low:
                break
            if span_low > low:
                load, low = mean, span_low
            if span_high < high:
                high = span_high
            if span_s >= known_s:
                break
        return min(load, high), low, high

    def _closed_loop(
        self, observation: Observation, blind_ceiling: float, burst_share: float, now_s: float
    ) -> Demand | None:
        """Returns the concurrency as the demand if it is level, and else None."""
        level = self._level.find(self._rare_level_s, now_s)
        if not level:
            return None
        source: Source = "closed loop" if level.has_completions else "concurrency"
        return Demand(
            source=source,
            per_replica=observation.scaling.target,
            load=level.low,
            low=level.low,
            high=level.high,
            ceiling=math.inf if level.has_completions else blind_ceiling,
            burst_share=burst_share,
        )

    def _backlog(self, observation: Observation, rate: float, limit: float) -> tuple[float, float]:
        """Returns the queue that a new replica will find, and the replicas that drain it."""
        traffic, config, start_s = observation.traffic, self._config, observation.start_s
        if not traffic.waiting:
            return 0, 0
        if math.isinf(limit):  # no replica has said yet what it can run
            limit = observation.scaling.target
        replica_rate = self._service_time.rate_at(limit)
        # The replicas asked for during the last start are those that are ready during the next.
        served_rate = replica_rate * self._sizes.mean(max(1, start_s))
        backlog = min(traffic.waiting + (rate - served_rate) * start_s, config.max_backlog_requests)
        if backlog <= 0:
            return 0, 0
        drain_s = config.drain_s + config.drain_starts * start_s
        all_at_once = (traffic.running + backlog) / limit
        for_load = rate / replica_rate
        return backlog, min(for_load + backlog / drain_s / replica_rate, max(for_load, all_at_once))

    def _concurrency_limit(self, observation: Observation, now_s: float) -> float:
        """Returns the most that a replica runs, which a standing queue may show to be less."""
        config, stated = self._config, observation.concurrency_limit
        if observation.ready and observation.metrics_complete and not observation.stalled:
            each = observation.traffic.mean_running / observation.ready
            is_full = min(self._queued_for_s, self._level.ready_for_s) >= config.standing_queue_s
            if is_full and each >= 1:
                self._seen_limit = math.ceil(each)
                self._seen_limit_until_s = now_s + config.limit_memory_s
            elif each > self._seen_limit:
                self._seen_limit = math.inf
        return min(stated, self._seen_limit) if now_s < self._seen_limit_until_s else stated

    def _burst_share(self, target: float, limit: float) -> float:
        """Returns the share of a load's replicas that run it with no queue and little slowdown."""
        config, service_time = self._config, self._service_time
        slowed_batch = service_time.batch_at(
            (1 + config.burst_slowdown) * service_time.at_s(target)
        )
        batch = min(config.burst_limit_share * limit, slowed_batch, config.burst_targets * target)
        if batch <= target:
            return 1
        return service_time.rate_at(target) / service_time.rate_at(batch)
