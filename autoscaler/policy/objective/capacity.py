"""Finds the highest request rate at which a replica misses its limits seldom enough.

A fleet's concurrency is a birth-death chain: requests arrive at random, and end at the rate that
the latency model gives for that concurrency. The misses at a mean rate are those at each
concurrency, weighted by how often the chain is there. So the headroom is larger for a small fleet,
and for an engine near saturation, whose concurrency swings widely.
"""

import math
from dataclasses import dataclass
from operator import mul

from autoscaler.policy.objective.attainment import Limits
from autoscaler.policy.objective.config import CONFIG
from autoscaler.policy.objective.latency import LatencyModel
from autoscaler.policy.objective.residuals import Tail

_GRID_RATIO = 1.025  # between the concurrencies at which the chain is evaluated
_BISECTIONS = 12
_CERTAIN = 0.99  # a share of misses past which more load can be taken to miss always


@dataclass(frozen=True)
class ReplicaModel:
    """All that is known of a replica: its mean latencies, their tails, and how many it admits."""

    latency: LatencyModel
    ttft_tail: Tail
    tpot_tail: Tail
    slots: float

    def miss_share(self, limits: Limits, concurrency: float) -> float:
        """Returns the share of requests that miss while there are this many for each replica."""
        latency, batch = self.latency, min(concurrency, self.slots)
        queued_s = (concurrency - batch) / latency.requests_per_s(batch)
        ttft_misses = tpot_misses = 0.0
        if limits.ttft_s:
            prediction, left_s = latency.ttft_less_prefill(batch), limits.ttft_s - queued_s
            for share, tokens in latency.mix.prefill_classes:
                residual = prediction.residual(left_s - latency.prefill_s(tokens))
                ttft_misses += share * self.ttft_tail.share_over(residual)
        elif queued_s > CONFIG.max_queue_share * latency.duration_s(batch):
            return 1
        if limits.tpot_s and latency.mix.output_tokens > 1:
            tpot_misses = self.tpot_tail.share_over(latency.tpot(batch).residual(limits.tpot_s))
        return 1 - (1 - ttft_misses) * (1 - tpot_misses)


def find_capacity(
    model: ReplicaModel,
    limits: Limits,
    budget: float,
    replicas: float,
    correction: float = 1,
    max_requests_per_s: float = math.inf,
) -> float:
    """Returns the mean concurrency for each of `replicas` at which `budget` may miss."""
    allowed = _allowed_misses(model, limits, budget)
    chain = _Chain(model, limits, replicas)
    low, high = chain.max_requests_per_s / 2**_BISECTIONS, chain.max_requests_per_s
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if chain.miss_share(middle) <= allowed else (low, middle)
    requests_per_s = min(low * (1 - CONFIG.headroom) * correction, max_requests_per_s)
    concurrency = chain.mean_concurrency(requests_per_s)
    # Past saturation the mean is infinite, and not even a level load may be that high.
    return max(CONFIG.min_concurrency, min(concurrency, chain.highest_within(allowed), model.slots))


def find_level_capacity(
    model: ReplicaModel, limits: Limits, budget: float, correction: float = 1
) -> float:
    """Returns the capacity for a closed loop, whose concurrency has no peaks to leave room for."""
    chain = _Chain(model, limits, CONFIG.max_pooled_replicas)
    highest = chain.highest_within(_allowed_misses(model, limits, budget))
    # A whole number, since at a mean of 2.5 half of the replicas run 3.
    return max(1, math.floor(min(highest * min(1, correction), model.slots)))


def _allowed_misses(model: ReplicaModel, limits: Limits, budget: float) -> float:
    # Requests that miss even on an idle replica use up the budget, and no headroom helps them.
    inevitable = model.miss_share(limits, 1)
    return inevitable + max(
        CONFIG.budget_share * (budget - inevitable), CONFIG.min_budget_share * budget
    )


class _Chain:
    """The states of a fleet, from empty up to where every request misses."""

    def __init__(self, model: ReplicaModel, limits: Limits, replicas: float) -> None:
        latency, self._replicas = model.latency, replicas
        self._totals: list[float] = []  # the requests in the fleet
        self._log_weights: list[float] = []  # of each state, at one arrival a second
        self._misses: list[float] = []

        def completions_per_s(total: float) -> float:
            return replicas * latency.requests_per_s(min(total / replicas, model.slots))

        total = log_weight = 0.0
        while not self._misses or self._misses[-1] < _CERTAIN:
            width = max(1, total * (_GRID_RATIO - 1))
            self._totals.append(total)
            self._log_weights.append(log_weight + math.log(width))
            self._misses.append(model.miss_share(limits, self._met_concurrency(total)))
            log_weight -= width * math.log(completions_per_s(total + (width + 1) / 2))
            total += width
        self._beyond = total, log_weight
        self.max_requests_per_s = completions_per_s(total + 1) / replicas  # for each replica

    def miss_share(self, requests_per_s: float) -> float:
        """Returns the share of requests that miss at this mean rate for each replica."""
        return float(sum(map(mul, self._shares(requests_per_s), [*self._misses, 1])))

    def mean_concurrency(self, requests_per_s: float) -> float:
        """Returns the mean for each replica at this rate, which is infinite past saturation."""
        if requests_per_s >= self.max_requests_per_s:
            return math.inf
        totals = [*self._totals, self._beyond[0]]
        return float(sum(map(mul, self._shares(requests_per_s), totals))) / self._replicas

    def _shares(self, requests_per_s: float) -> list[float]:
        """Returns the share of time in each state, and then that in all states past the last."""
        log_rate = math.log(self._replicas * requests_per_s)
        logs = [w + log_rate * n for w, n in zip(self._log_weights, self._totals, strict=True)]
        # The states past the last form a geometric series, and all their requests miss.
        total, log_weight = self._beyond
        log_series = -math.log1p(-requests_per_s / self.max_requests_per_s)
        logs.append(log_weight + log_rate * total + log_series)
        highest = max(logs)
        weights = [math.exp(log - highest) for log in logs]
        whole = sum(weights)
        return [weight / whole for weight in weights]

    def highest_within(self, allowed: float) -> float:
        """Returns the highest steady concurrency at which no more than `allowed` miss."""
        states = zip(self._totals, self._misses, strict=True)
        return self._met_concurrency(max((n for n, miss in states if miss <= allowed), default=0))

    def _met_concurrency(self, total: float) -> float:
        """Returns the concurrency that a request meets, itself included, in a fleet of `total`."""
        return max(1, (total + 1) / self._replicas)
