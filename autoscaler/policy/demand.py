"""Estimates a service's demand: the first stage of a decision.

The requests in flight are a poor guide, since under overload they grow without bound. So demand
is the offered load: the arrival rate times the service time at the target (Little's law). Refused
requests are arrivals too. Only in a closed loop, where overload lowers the arrival rate, is the
concurrency itself the demand.
"""

import math
from typing import Literal, NamedTuple

from autoscaler.policy.config import PolicyConfig
from autoscaler.policy.history import Extremes, Series
from autoscaler.policy.observation import Observation
from autoscaler.policy.service_time import ServiceTime


class Demand(NamedTuple):
    """A service's load, in the unit of its target: requests at once, or requests a second."""

    source: Literal["idle", "offered load", "closed loop", "concurrency", "request rate"]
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
        self._arrivals, self._completions = Series(history_s), Series(history_s)
        self._concurrency, self._running = Extremes(history_s), Extremes(history_s)
        self._service_time = ServiceTime(config)
        self._last_s: float | None = None
        self._ready, self._ready_for_s, self._queued_for_s = 0, 0.0, 0.0
        self._seen_limit, self._seen_limit_until_s = math.inf, -math.inf

    def estimate(self, observation: Observation, now_s: float) -> Demand:
        """Records one tick, and returns the demand."""
        self._record(observation, now_s)
        config, scaling, traffic = self._config, observation.scaling, observation.traffic
        service_time, target = self._service_time, scaling.target
        limit = self._concurrency_limit(observation, now_s)
        by_rate = scaling.metric == "rps"
        burst_share = 1 if by_rate else self._burst_share(target, limit)
        rare_level_s = max(
            config.rare_level_s, config.rare_level_service_times * service_time.recent_s
        )
        hold_s = scaling.window_s or config.hold_for_s(observation.start_s)
        if self.idle_s >= min(rare_level_s, hold_s):
            return Demand("idle", target, burst_share=burst_share)
        if by_rate:
            return Demand("request rate", target, *self._offered_load(per_request=1))

        blind_ceiling = config.max_blind_growth * max(1, observation.ready) * target
        if level := self._level_concurrency(rare_level_s):
            clients, completions = level
            if completions > 1:
                return Demand(
                    "closed loop", target, clients, clients, clients, burst_share=burst_share
                )
            return Demand("concurrency", target, clients, clients, clients, blind_ceiling)

        service_s = service_time.at_s(target)
        load, low, high = self._offered_load(per_request=service_s)
        fewest, most = self._running.within(rare_level_s)
        if fewest > high:
            # The arrivals do not account for what runs: requests have become longer than any that
            # has finished, or they come through a gateway that cannot be read.
            return Demand("concurrency", target, fewest, fewest, most, blind_ceiling)
        ceiling = traffic.running + traffic.waiting + traffic.refusals_per_s * service_s
        backlog, backlog_replicas = self._backlog(
            observation, min(load, ceiling) / service_s, limit
        )
        if not service_time.recent_s:
            ceiling = min(ceiling, blind_ceiling)
            backlog_replicas = min(backlog_replicas, blind_ceiling / target)
        per_replica = target
        if limit < target:  # replicas are full before they reach the target
            usable = config.burst_limit_share * limit
            per_replica = service_time.rate_at(usable) * service_s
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
        self._ready_for_s = self._ready_for_s + elapsed_s if observation.ready == self._ready else 0
        self._queued_for_s = self._queued_for_s + elapsed_s if traffic.waiting else 0
        self._ready = observation.ready
        self._service_time.add(observation, elapsed_s)
        service_s = self._service_time.at_s(scaling.target)
        batch = traffic.mean_running / max(1, observation.ready)
        per_request = 1 if scaling.metric == "rps" else service_s
        self._offered.add(traffic.arrivals_per_s * per_request, now_s)
        self._arrivals.add(traffic.arrivals_per_s, now_s)
        self._completions.add(traffic.completions_per_s, now_s)
        self._concurrency.add(traffic.mean_running + traffic.mean_waiting, now_s)
        # What would run at the target. While a queue drains, that says nothing of the demand.
        overload = max(1, self._service_time.at_s(batch) / service_s)
        self._running.add(0 if traffic.mean_waiting else traffic.mean_running / overload, now_s)
        self._sizes.add(observation.size - observation.stalled, now_s)

    def _offered_load(self, per_request: float) -> tuple[float, float, float]:
        """Returns the load, and its lower and upper bound.

        Each span's mean bounds the load. Longer spans narrow the bounds until one contradicts
        them, which means that the load changed within that span.
        """
        load, low, high = 0.0, 0.0, math.inf
        known_s = self._offered.known_s
        for span_s, errors_below, errors_above in self._config.spans:
            mean, variance = self._offered.mean_and_variance(span_s)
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

    def _level_concurrency(self, rare_level_s: float) -> tuple[float, float] | None:
        """Returns the clients of a closed loop and their recent completions, or None if it is none.

        Each such client sends a request when its last one ends, so their concurrency is level. So
        is that of long requests, of which none has finished yet.
        """
        config, span_s = self._config, self._config.level_s
        while True:
            if span_s > self._completions.known_s:
                return None
            low, high = self._concurrency.within(span_s)
            allowed = config.level_requests_at_once
            if not low or high - low > allowed + config.level_share_of_noise * math.sqrt(low):
                return None
            completions = self._completions.mean(span_s) * span_s
            if completions >= config.level_requests or span_s >= rare_level_s:
                break
            span_s = min(2 * span_s, rare_level_s)
        if high - low > allowed + config.level_share_of_noise * math.sqrt(completions):
            return None
        if (
            self._arrivals.mean(span_s) * span_s
            > config.max_arrivals_per_completion * completions + 1
        ):
            return None
        if completions <= 1 and self._ready_for_s < span_s:
            return None  # new replicas have not had the time to finish anything
        return low, completions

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
            is_full = min(self._queued_for_s, self._ready_for_s) >= config.standing_queue_s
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
