"""Derives a scaleTarget and a latency profile from runs at rising concurrency on one replica."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from loadtest.results import Objective, Run
from serve.engines.profile import LatencyProfile


class SweepLevel(NamedTuple):
    """The attainment and medians at one concurrency. The fields are keys of `--sweep --json`."""

    concurrency: int
    attainment: float
    first_token_s: float
    per_token_s: float
    prompt_tokens: float
    output_tokens: float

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
        )

    def prefill_tokens_per_step(self) -> float:
        """Returns the tokens of other requests' prompts that are prefilled during one step."""
        return self.prompt_tokens * (self.concurrency - 1) / self.output_tokens


def concurrencies(limit: int) -> Iterator[int]:
    """Yields the powers of two below `limit`, and then `limit`."""
    yield from (2**power for power in range(math.ceil(math.log2(limit))))
    yield limit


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
    batch_sizes = [level.concurrency for level in levels]
    steps_s = [
        level.per_token_s - prompt_token_s * level.prefill_tokens_per_step() for level in levels
    ]
    slope_s = 0.0
    if len(levels) > 1:
        slope_s = max(0.0, statistics.linear_regression(batch_sizes, steps_s).slope)
    return LatencyProfile(
        step_s=max(1e-4, steps_s[0] - slope_s),
        step_per_sequence_s=slope_s,
        prompt_token_s=prompt_token_s,
        max_sequences=max(batch_sizes),  # nothing is known beyond it
    )


def fit_error(profile: LatencyProfile, levels: Sequence[SweepLevel]) -> float:
    """Returns the worst relative error of the profile's time per token."""

    def predicted_s(level: SweepLevel) -> float:
        prompts_s = profile.prompt_token_s * level.prefill_tokens_per_step()
        return profile.step_time_s(level.concurrency, 0) + prompts_s

    return max(abs(predicted_s(level) / max(level.per_token_s, 1e-9) - 1) for level in levels)
