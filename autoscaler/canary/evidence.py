"""Weighs the evidence that a canary fails more often, or is slower, than the stable revision.

The tests are sequential: they may be consulted after every block of requests. Each block gives an
e-value, a number whose mean is at most 1 if the canary is no worse. By Ville's inequality a running
product of e-values then reaches `STOP_AT` with a probability of at most 1 / `STOP_AT`, however long
the rollout lasts. Only requests of one block are compared with each other, so an outage or a change
of prompts that touches both revisions is no evidence.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from serve.protocol import Histogram, Results

STOP_AT = 400  # the tests' weights sum to 3.5, so under 1 equal canary of 100 is stopped
_ERROR_RATIOS = (2, 4, 16)  # the alternatives: the canary fails so many times as often
_SLOWER_BY_BUCKETS = 1  # a canary may be up to 19% slower
# At any load it may be 41% slower, since one busy spell slows many requests at once.
_ANY_LOAD_SLOWER_BY_BUCKETS, _ANY_LOAD_WEIGHT = 2, 0.25
_LATENCY_STAKE = 1.0  # the best where a canary's request is the slower in three pairs of four
_MAX_LOG_E_VALUE = 50.0  # against an overflow; an e-value may always be lowered


class Evidence(NamedTuple):
    """How strongly the blocks so far speak against a canary. Up to 1, they do not."""

    blocks: int = 0
    errors_by_ratio: tuple[float, ...] = (0.0,) * len(_ERROR_RATIOS)
    first_token_at_like_load: float = 0.0
    per_token_at_like_load: float = 0.0
    first_token_at_any_load: float = 0.0
    per_token_at_any_load: float = 0.0

    @property
    def first_token(self) -> float:
        return self.first_token_at_like_load + _ANY_LOAD_WEIGHT * self.first_token_at_any_load

    @property
    def per_token(self) -> float:
        return self.per_token_at_like_load + _ANY_LOAD_WEIGHT * self.per_token_at_any_load

    @property
    def errors(self) -> float:
        return sum(self.errors_by_ratio) / len(_ERROR_RATIOS)

    @property
    def strongest(self) -> float:
        return max(self.errors, self.first_token, self.per_token)


def add_block(
    evidence: Evidence, canary: Results, stable: Results, *, is_share_even: bool = False
) -> Evidence:
    """Returns the evidence after one more block, in which both revisions must have had trials.

    `is_share_even` says that a canary's replica has been sent no more requests than a stable one.
    """
    blocks = evidence.blocks + 1
    # A product starts at every block, with weights that sum to 1. A canary that turns bad late thus
    # need not first outweigh all its good blocks.
    weight = 1 / (blocks * (blocks + 1))

    def grown(so_far: float, log_e_value: float) -> float:
        return (so_far + weight) * math.exp(min(log_e_value, _MAX_LOG_E_VALUE))

    first_token = canary.trial_first_token, stable.trial_first_token
    per_token = canary.trial_per_token, stable.trial_per_token
    return Evidence(
        blocks=blocks,
        errors_by_ratio=tuple(
            grown(so_far, _log_e_value_of_errors(canary, stable, ratio))
            for so_far, ratio in zip(evidence.errors_by_ratio, _ERROR_RATIOS, strict=False)
        ),
        first_token_at_like_load=grown(
            evidence.first_token_at_like_load, _log_e_value_at_like_load(*first_token)
        ),
        per_token_at_like_load=grown(
            evidence.per_token_at_like_load, _log_e_value_at_like_load(*per_token)
        ),
        first_token_at_any_load=grown(
            evidence.first_token_at_any_load,
            _log_e_value_at_any_load(*first_token) if is_share_even else 0,
        ),
        per_token_at_any_load=grown(
            evidence.per_token_at_any_load,
            _log_e_value_at_any_load(*per_token) if is_share_even else 0,
        ),
    )


def count_compared(canary: Results, stable: Results, *, is_share_even: bool) -> int:
    """Counts the canary's requests in a block whose latency is compared with a stable one's."""
    if is_share_even:
        return min(canary.timed_trials, stable.timed_trials)
    return max(
        sum(pairs for pairs, _, _ in _pairs_at_like_load(ours, theirs))
        for ours, theirs in (
            (canary.trial_first_token, stable.trial_first_token),
            (canary.trial_per_token, stable.trial_per_token),
        )
    )


def at_any_load(by_load: Mapping[int, Histogram]) -> Histogram:
    return sum(map(Counter, by_load.values()), Counter[int]())


def _log_e_value_of_errors(canary: Results, stable: Results, ratio: float) -> float:
    """Returns the log likelihood ratio of where the failures fell, whatever their common rate.

    If the revisions are equal, a failure is the canary's as often as a trial is.
    """
    share = canary.trials / (canary.trials + stable.trials)
    failures = canary.failed_trials + stable.failed_trials
    return canary.failed_trials * math.log(ratio) - failures * math.log(1 - share + share * ratio)


def _log_e_value_at_like_load(
    canary: Mapping[int, Histogram], stable: Mapping[int, Histogram]
) -> float:
    """Compares the latencies of replicas that were about as busy."""
    return sum(
        pairs * _log_e_value_of_pair(ours, theirs, _SLOWER_BY_BUCKETS)
        for pairs, ours, theirs in _pairs_at_like_load(canary, stable)
    )


def _pairs_at_like_load(
    canary: Mapping[int, Histogram], stable: Mapping[int, Histogram]
) -> Iterator[tuple[int, Histogram, Histogram]]:
    """Yields a number of pairs of requests, with the canary's latencies and the stable ones.

    A step takes longer in a larger batch, and a canary's replicas are often the busier ones, as
    when its share has just grown. So each of its requests is paired with one of a stable replica
    that was at least as busy, and one that finds no such partner is left out.
    """
    unpaired = {level: sum(histogram.values()) for level, histogram in sorted(stable.items())}
    for level, ours in sorted(canary.items(), reverse=True):
        wanted = sum(ours.values())
        for stable_level, available in unpaired.items():
            if stable_level >= level and (pairs := min(wanted, available)):
                yield pairs, ours, stable[stable_level]
                unpaired[stable_level], wanted = available - pairs, wanted - pairs


def _log_e_value_at_any_load(
    canary: Mapping[int, Histogram], stable: Mapping[int, Histogram]
) -> float:
    """Compares all latencies, for a canary that can be the busier only by being the slower.

    A slow replica holds each request for longer, and so may find no stable one that is as busy.
    """
    ours, theirs = at_any_load(canary), at_any_load(stable)
    if not (pairs := min(sum(ours.values()), sum(theirs.values()))):
        return 0
    return pairs * _log_e_value_of_pair(ours, theirs, _ANY_LOAD_SLOWER_BY_BUCKETS)


def _log_e_value_of_pair(canary: Histogram, stable: Histogram, allowed_buckets: int) -> float:
    """Returns Hoeffding's bound on the Mann-Whitney statistic, which assumes no distribution."""
    excess = _share_slower(canary, stable, allowed_buckets) - 0.5
    return _LATENCY_STAKE * excess - _LATENCY_STAKE**2 / 8


def _share_slower(canary: Histogram, stable: Histogram, allowed_buckets: int) -> float:
    """Returns the share of all pairs in which the canary is slower than allowed. A tie is half."""
    slower = 0.0
    for bucket, count in canary.items():
        tie = bucket - allowed_buckets
        faster = sum(others for other, others in stable.items() if other < tie)
        slower += count * (faster + stable.get(tie, 0) / 2)
    return slower / (sum(canary.values()) * sum(stable.values()))
