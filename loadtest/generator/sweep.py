"""Derives a scaleTarget and a latency profile from runs at rising concurrency on one replica."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from loadtest.results import Objective, Outcome, Run
from serve.engines.profile import LatencyProfile

_DEFAULTS = LatencyProfile()
_EDGE_PRECISION = 1 / 16  # of the edge; two runs of one level differ by about as much
# Below its limit an engine decodes nearly all of a closed loop's requests at some moment.
_MAX_DECODING_SHARE_AT_LIMIT = 0.9
_MIN_OUTPUT_TOKENS_FOR_LIMIT = 8  # shorter answers end before the last of a batch has begun


class SweepLevel(NamedTuple):
    """The attainment and medians at one concurrency. The fields are keys of `--sweep --json`."""

    concurrency: int
    attainment: float
    first_token_s: float
    per_token_s: float
    prompt_tokens: float
    output_tokens: float
    peak_decoding: int = 0  # the most requests that were receiving tokens at once

    @classmethod
    def from_run(cls, run: Run, concurrency: int, objective: Objective) -> "SweepLevel | None":
        """Summarizes a closed-loop run, or returns None if no request was answered.

        Each client's first request is left out, since those all arrive at once.
        """
        ordered = sorted(run.outcomes, key=lambda outcome: outcome.at_s)
        steady = ordered[concurrency:] or ordered
        answered = [outcome for outcome in steady if not outcome.failure]
        if not answered:
            return None
        return cls(
            concurrency=concurrency,
            attainment=sum(map(objective.met_by, steady)) / len(steady),
            first_token_s=statistics.median(o.first_token_s or 0 for o in answered),
            per_token_s=statistics.median(o.per_token_s for o in answered),
            prompt_tokens=statistics.median(o.prompt_tokens for o in answered),
            output_tokens=statistics.median(o.output_tokens for o in answered),
            peak_decoding=_peak_decoding([o for o in ordered if not o.failure]),
        )

    def prefill_tokens_per_step(self, batch_size: int) -> float:
        """Returns the tokens of other requests' prompts that are prefilled during one step."""
        return self.prompt_tokens * (batch_size - 1) / self.output_tokens


def _peak_decoding(answered: Sequence[Outcome]) -> int:
    changes = []
    for outcome in answered:
        first_token_at_s = outcome.at_s + (outcome.first_token_s or 0)
        # The last token is left out, since it may be read after the next request's first.
        end_s = outcome.at_s + outcome.total_s - outcome.per_token_s
        changes += [(first_token_at_s, 1), (end_s, -1)]
    return max(itertools.accumulate(change for _, change in sorted(changes)))


def next_concurrency(passed: int, missed: int | None, limit: int) -> int | None:
    """Returns the level to run after the highest that passed and the lowest that missed, if any.

    Levels double up to `limit` until one misses, and then halve the gap between the two.
    """
    if missed is None:
        return min(limit, max(1, 2 * passed)) if passed < limit else None
    return (passed + missed) // 2 if missed - passed > max(1, passed * _EDGE_PRECISION) else None


def engine_limit(levels: Sequence[SweepLevel]) -> int | None:
    """Returns the most requests that the engine runs at once, if a level kept others from it."""
    highest = max(levels, key=lambda level: level.concurrency)
    peak = max(level.peak_decoding for level in levels)
    # With long prompts and short answers, the prefill budget of a step is what caps the batch.
    fed_by_prefill = (
        _DEFAULTS.prompt_tokens_per_step / highest.prompt_tokens * highest.output_tokens
    )
    is_shown = (
        0 < peak <= _MAX_DECODING_SHARE_AT_LIMIT * highest.concurrency
        and peak < fed_by_prefill / 2
        and highest.output_tokens >= _MIN_OUTPUT_TOKENS_FOR_LIMIT
    )
    return peak if is_shown else None


def recommend_target(levels: Sequence[SweepLevel], objective: Objective) -> int | None:
    """Returns a scaleTarget that meets the objective, or None if no level did.

    A target is a mean, and random arrivals take a replica two standard deviations above it. So
    this solves `target + 2 * sqrt(target) = the highest concurrency that passed`.
    """
    passed = [level.concurrency for level in levels if level.attainment >= objective.attainment]
    return max(1, math.floor((math.sqrt(max(passed) + 1) - 1) ** 2)) if passed else None


def fit_profile(levels: Sequence[SweepLevel]) -> LatencyProfile:
    """Fits the prefill time to the first level, and a line to the step times of all levels."""
    alone = levels[0]
    prompt_token_s = max(0.0, alone.first_token_s - alone.per_token_s) / alone.prompt_tokens
    highest = max(level.concurrency for level in levels)
    max_sequences = engine_limit(levels) or max(highest, _DEFAULTS.max_sequences)
    batch_sizes = [min(level.concurrency, max_sequences) for level in levels]
    steps_s = [
        level.per_token_s - prompt_token_s * level.prefill_tokens_per_step(batch_size)
        for level, batch_size in zip(levels, batch_sizes, strict=True)
    ]
    slope_s = 0.0
    if len(set(batch_sizes)) > 1:
        slope_s = max(0.0, statistics.linear_regression(batch_sizes, steps_s).slope)
    return LatencyProfile(
        step_s=max(1e-4, steps_s[0] - slope_s),
        step_per_sequence_s=slope_s,
        prompt_token_s=prompt_token_s,
        max_sequences=max_sequences,
    )


def fit_error(profile: LatencyProfile, levels: Sequence[SweepLevel]) -> float:
    """Returns the worst relative error of the profile's time per token."""

    def predicted_s(level: SweepLevel) -> float:
        batch_size = min(level.concurrency, profile.max_sequences)
        prompts_s = profile.prompt_token_s * level.prefill_tokens_per_step(batch_size)
        return profile.step_time_s(batch_size, 0) + prompts_s

    return max(abs(predicted_s(level) / max(level.per_token_s, 1e-9) - 1) for level in levels)
