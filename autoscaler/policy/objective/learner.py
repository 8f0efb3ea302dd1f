"""Learns one revision's capacity under one objective, from its replicas' timings."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from autoscaler.policy.objective.attainment import Attainment, Limits, tpot_s
from autoscaler.policy.objective.batch_curve import BatchBin, BatchBins, is_varied
from autoscaler.policy.objective.capacity import ReplicaModel, find_capacity, find_level_capacity
from autoscaler.policy.objective.config import CONFIG
from autoscaler.policy.objective.correction import Correction, FleetCondition
from autoscaler.policy.objective.latency import LatencyModel
from autoscaler.policy.objective.learnt import Learnt, objective_terms
from autoscaler.policy.objective.load_history import LoadHistory
from autoscaler.policy.objective.reach import Reach
from autoscaler.policy.objective.requests import RecentRequests, prefill_tokens
from autoscaler.policy.objective.residuals import Residuals
from autoscaler.policy.objective.step_time import StepTimeFit
from manifests.spec import Scaling
from serve.protocol import MAX_REPORTED, RequestTiming


class FleetReading(NamedTuple):
    """What a service's gateways and replicas have reported since the last reading."""

    timings: Sequence[RequestTiming]  # of the revision that is learnt
    other_timings: Sequence[RequestTiming]  # of other revisions; they count only as attainment
    arrivals_per_s: float
    running: float
    waiting: float
    refusals_per_s: float
    failures_per_s: float
    ready: int
    starting: int
    start_s: float  # how long a replica takes to start
    # These two are of the replicas that `timings` come from.
    slots: float  # the most requests that one admits
    kv_cache_tokens: float  # 0 if it is unknown


class _Ended(NamedTuple):
    timing: RequestTiming
    arrived_s: float
    batch: float | None  # that its latency is to be predicted for


class CapacityLearner:
    """Gives `capacity`, a concurrency for each replica. Call `observe` about once a second."""

    def __init__(self, revision: str, scaling: Scaling, learnt: Learnt | None = None) -> None:
        assert scaling.objective
        self.revision = revision
        self.capacity: float | None = None
        self.only_lone_requests = False  # then `capacity` rests on a presumed cost of batching
        self.attainment = Attainment()
        self._scaling, self._terms = scaling, objective_terms(scaling)
        self._limits = Limits(scaling.objective.ttft_s, scaling.objective.tpot_s)
        self._reach = Reach(self._limits)
        self._budget = max(1 - scaling.objective.percent / 100, CONFIG.min_budget)
        self._requests, self._fit = RecentRequests(), StepTimeFit()
        self._ttft_residuals, self._tpot_residuals = Residuals(), Residuals()
        self._correction = Correction()
        self._latency: LatencyModel | None = None
        self._bins = BatchBins()
        self._load = LoadHistory()
        self._overloaded = self._is_level = False
        self._max_batch = self._kv_cache_tokens = 0.0
        self._goal: float | None = None  # what `capacity` moves towards
        self._is_bounded = False  # by the manifest's target, or by the batches seen
        self._restored: float | None = None
        self._learnt_from = 0  # requests, since this learner was made
        # What has come since the last update.
        self._ended: list[_Ended] = []
        self._others: list[RequestTiming] = []
        self._refusals = self._failures = 0.0
        self._updated_s = -math.inf
        if learnt:
            self.restore(learnt)

    @property
    def unreachable(self) -> Limits:
        """The best that a replica achieves, for each limit that is under that."""
        return self._reach.unreachable

    def restore(self, learnt: Learnt) -> None:
        """Takes over what still holds of earlier learning. Any capacity beats none as a start."""
        if learnt.revision != self.revision:
            if not self._latency:
                self.capacity = self._goal = learnt.capacity
            return
        self.capacity = self._goal = learnt.capacity
        self._fit = StepTimeFit(learnt.fit_moments, learnt.fit_requests)
        self._bins = BatchBins(map(BatchBin._make, learnt.batch_bins))
        self._note_batches()
        if learnt.objective == self._terms:
            self._restored, self._correction.factor = learnt.capacity, learnt.correction
            self._reach.restore(learnt.unreachable)

    def learnt(self) -> Learnt | None:
        """Returns what is to be stored, or None until this learner has made a fit of its own."""
        if not self._latency or not self._goal:
            return None
        return Learnt(
            revision=self.revision,
            fit_moments=tuple(self._fit.moments),
            fit_requests=self._fit.requests,
            batch_bins=tuple(self._bins.known),
            objective=self._terms,
            capacity=self._goal,
            correction=self._correction.factor,
            best_ttft_seconds=self.unreachable.ttft_s,
            best_tpot_seconds=self.unreachable.tpot_s,
        )

    def observe(self, reading: FleetReading, max_replicas: int, now_s: float) -> None:
        elapsed_s = self._load.add(
            reading.arrivals_per_s, reading.running, reading.waiting, reading.ready, now_s
        )
        for timing in map(_plausible, reading.timings):
            arrived_s = now_s - timing.total_s - timing.queued_s
            self._ended.append(_Ended(timing, arrived_s, self._load.batch_met_by(timing)))
            self._max_batch, self._kv_cache_tokens = reading.slots, reading.kv_cache_tokens
        self._others += map(_plausible, reading.other_timings)
        self._refusals += reading.refusals_per_s * elapsed_s
        self._failures += reading.failures_per_s * elapsed_s
        condition = self._condition(reading, max_replicas)
        self._overloaded = condition in ("cold", "short")
        self._correction.observe(condition, now_s)
        self._reach.observe(condition == "at maximum", now_s)
        # The first fit is made as soon as it can be.
        if now_s - self._updated_s >= CONFIG.update_every_s or not self._latency:
            self._update(reading.start_s, now_s)
        if self._goal:
            kept = math.exp(-elapsed_s / CONFIG.smoothing_s)
            self.capacity = self._goal * ((self.capacity or self._goal) / self._goal) ** kept

    def _condition(self, reading: FleetReading, max_replicas: int) -> FleetCondition:
        load = reading.running + reading.waiting
        if not reading.ready:
            return "cold" if load else "light"
        fill = load / reading.ready / (self.capacity or math.inf)
        if fill > 1 and reading.ready >= max_replicas:
            return "at maximum"
        if fill > CONFIG.shortage_ratio or (reading.starting and fill > 1):
            return "short"
        # Where some bound holds the capacity down, a lack of misses says nothing of the prediction.
        is_near = fill > CONFIG.near_capacity_share and not self._is_bounded
        return "near capacity" if is_near else "light"

    def _update(self, start_s: float, now_s: float) -> None:
        """Learns from the requests that have ended since the last update."""
        elapsed_s = min(now_s - self._updated_s, 2 * CONFIG.update_every_s)
        ended, timings = self._ended, [item.timing for item in self._ended]
        self._updated_s, self._ended = now_s, []
        self._learnt_from += len(timings)
        if timings:
            self._refit(timings, now_s)
        self._judge(timings, elapsed_s, now_s)
        if not timings or not self._latency:
            return
        present = self._latency.with_prefill_times(self._requests.prefill_growth(now_s))
        for item in ended:
            self._add_residuals(item, present)
        slots = self._slots(self._latency)
        if self._load.is_busy:  # a closed loop that has just ended was one all the same
            self._is_level = self._load.is_level(sum(t.total_s for t in timings) / len(timings))
        deviation = CONFIG.level_prior_deviation if self._is_level else 1
        tails = self._ttft_residuals.tail(deviation), self._tpot_residuals.tail(deviation)
        # A replica that is asked for now must suit the prompts that there are when it is ready.
        ahead = self._latency.with_prefill_times(self._requests.prefill_growth(now_s + start_s))
        model = ReplicaModel(ahead, *tails, slots)
        self._find_unreachable(ahead, now_s)
        self._goal = self._find_goal(model, start_s)
        if self.only_lone_requests:  # the capacity so far was a guess, and is not worth smoothing
            self.capacity = self._goal
        self._note_batches()

    def _note_batches(self) -> None:
        self.only_lone_requests = self._bins.known[-1].batch < CONFIG.varied_batch_ratio

    def _refit(self, timings: Sequence[RequestTiming], now_s: float) -> None:
        self._requests.add(timings, now_s, overloaded=self._overloaded)
        self._reach.add(timings)
        mix = self._requests.mix()
        max_batch = math.inf
        if self.capacity and self._fit.requests >= CONFIG.min_fit_requests:
            max_batch = CONFIG.max_fit_load_ratio * (self.capacity + 1)
        if usual := [timing for timing in timings if timing.batch <= max_batch]:
            self._fit.add(usual, mix.context_tokens)
        for timing in timings:
            self._bins.add(timing, mix.context_tokens)
        if self._learnt_from >= CONFIG.min_requests:
            self._latency = LatencyModel(self._fit.solve(), self._bins.known, mix)

    def _judge(self, timings: Sequence[RequestTiming], elapsed_s: float, now_s: float) -> None:
        """Counts what users saw into the attainment and the correction. A refusal is a miss.

        So is a failure, but it corrects nothing: a crash says nothing of what a replica carries.
        """
        others, refusals, failures = self._others, self._refusals, self._failures
        self._others, self._refusals, self._failures = [], 0, 0

        def misses(limits: Limits, judged: Sequence[RequestTiming]) -> float:
            met = sum(limits.met_by(t, self._presumed_first_token_s(t)) for t in judged)
            return len(judged) - met + refusals

        requests = len(timings) + refusals
        all_misses = misses(self._limits, [*timings, *others])
        self.attainment.add(requests + len(others) + failures, all_misses + failures, now_s)
        if requests and self._latency:
            miss_share = misses(self._reach.scaling_limits, timings) / requests
            self._correction.update(miss_share, self._budget, elapsed_s, now_s)

    def _presumed_first_token_s(self, timing: RequestTiming) -> float:
        """Returns the predicted time to the first token, for a request whose own is not known."""
        if timing.first_token_s is not None or not self._latency:
            return 0
        prefill_s = self._latency.prefill_s(prefill_tokens(timing))
        return self._latency.ttft_less_prefill(timing.batch).mean_s + prefill_s

    def _add_residuals(self, ended: _Ended, latency: LatencyModel) -> None:
        timing, arrived_s, batch = ended
        if batch is None:
            return
        is_light = batch < CONFIG.min_load_share * (self.capacity or 0)
        if is_light and self._learnt_from > CONFIG.min_residuals:
            return
        # Where the mean is already over a limit, the spread around it does not matter.
        tpot_limit_s = self._reach.scaling_limits.tpot_s or math.inf
        if timing.queued_s > CONFIG.max_queued_s or latency.tpot(batch).mean_s > tpot_limit_s:
            return
        if timing.first_token_s is not None:
            rest_s = timing.first_token_s - latency.prefill_s(prefill_tokens(timing))
            self._ttft_residuals.add(latency.ttft_less_prefill(batch).residual(rest_s), arrived_s)
        if token_s := tpot_s(timing, self._presumed_first_token_s(timing)):
            self._tpot_residuals.add(latency.tpot(batch).residual(token_s), arrived_s)

    def _slots(self, latency: LatencyModel) -> float:
        """Returns how many of today's requests a replica admits, by its limit and its KV cache."""
        fitting = (self._kv_cache_tokens or math.inf) / latency.mix.peak_context_tokens
        # Shared prefixes let more fit than their lengths add up to.
        seen = max(timing.batch for timing in self._requests.timings)
        return max(1, min(self._max_batch, max(fitting, seen), MAX_REPORTED))

    def _find_unreachable(self, latency: LatencyModel, now_s: float) -> None:
        best = self._reach.best_limits(latency, self._requests.prefill_exceeded_by(self._budget))
        smallest_batch = self._bins.known[0].batch
        errors_s = self._reach.errors_s(best, latency, smallest_batch, self._fit.requests)
        self._reach.update(best, errors_s, self._is_missed, now_s)

    def _is_missed(self, limits: Limits) -> bool:
        """Returns whether too many recent requests missed, even without their wait in the queue."""
        timings = self._requests.timings
        return max(CONFIG.min_unreachable_misses, self._budget * len(timings)) <= sum(
            not limits.met_by(replace(t, queued_s=0), self._presumed_first_token_s(t))
            for t in timings
        )

    def _find_goal(self, model: ReplicaModel, start_s: float) -> float:
        """Returns the predicted capacity, within the manifest's ceiling and what has been seen."""
        scaling, limits, bins = self._scaling, self._reach.scaling_limits, self._bins.known
        has_ceiling = scaling.objective and scaling.objective.target_is_ceiling
        ceiling = scaling.target if has_ceiling else math.inf
        max_rate, ceiling = (ceiling, math.inf) if scaling.metric == "rps" else (math.inf, ceiling)
        factor = self._correction.factor
        if self._is_level and max_rate == math.inf:
            goal = find_level_capacity(model, limits, self._budget, factor)
        else:
            replicas = self._load.mean_running / (self.capacity or math.inf)
            pooled = min(max(1, replicas), CONFIG.max_pooled_replicas)
            factor /= self._load.rate_growth(start_s + CONFIG.detection_s)
            goal = find_capacity(model, limits, self._budget, pooled, factor, max_rate)
        trusted = max(Scaling.target, CONFIG.trusted_batch_ratio * bins[-1].batch)
        self._is_bounded = goal > min(trusted, ceiling)
        goal = min(goal, trusted)
        probe = max(1, bins[0].batch / CONFIG.max_probe_ratio)
        if any(self._reach.in_doubt):  # smaller batches will tell
            goal = min(goal, probe)
        is_early = self._fit.requests < CONFIG.min_fit_requests
        if not is_varied(bins) and (probe > 1 or is_early) and max_rate == math.inf:
            goal = max(goal, probe)
        if self._restored and self._learnt_from < CONFIG.restored_requests:
            kept = 1 - self._learnt_from / CONFIG.restored_requests
            goal *= (self._restored / goal) ** kept
        return min(goal, ceiling)


def _plausible(timing: RequestTiming) -> RequestTiming:
    """Mends what the arithmetic cannot bear, since a replica may run a tenant's image."""
    first_token_s = timing.first_token_s
    if timing.batch >= 1 and timing.output_tokens >= 1 and (first_token_s or 0) <= timing.total_s:
        return timing
    return replace(
        timing,
        batch=max(1, timing.batch),
        output_tokens=max(1, timing.output_tokens),
        first_token_s=first_token_s and min(first_token_s, timing.total_s),
    )
