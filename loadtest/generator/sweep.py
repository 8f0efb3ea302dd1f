"""From runs at rising concurrency on one replica: a scaleTarget, and a latency profile."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from loadtest.results import Objective, Run
from serve.engines.profile import LatencyProfile


class Level(NamedTuple):
    """Medians, of the requests that came after the first wave, which all arrive at once."""

    concurrency: int
    attainment: float
    first_token_s: float
    per_token_s: float
    prompt_tokens: float
    output_tokens: float

    @classmethod
    def of(cls, run: Run, concurrency: int, objective: Objective) -> "Level | None":
        ordered = sorted(run.outcomes, key=lambda outcome: outcome.at_s)
        settled = ordered[concurrency:] or ordered
        if not (answered := [outcome for outcome in settled if not outcome.failure]):
            return None
        columns = zip(
            *((o.first_token_s or 0, o.per_token_s, *o[1:3]) for o in answered), strict=True
        )
        attainment = sum(map(objective.met_by, settled)) / len(settled)
        return cls(concurrency, attainment, *map(statistics.median, columns))

    def others_prompt_tokens(self) -> float:
        """Of its neighbours' prompts, for each token that a request generates."""
        return self.prompt_tokens * (self.concurrency - 1) / self.output_tokens


def concurrencies(most: int) -> Iterator[int]:
    yield from (2**power for power in range(math.ceil(math.log2(most))))
    yield most


def recommend(levels: Sequence[Level], objective: Objective) -> int | None:
    """A target is a mean. Chance takes a replica two roots above it, and that must still pass."""
    passed = [level.concurrency for level in levels if level.attainment >= objective.attainment]
    return max(1, math.floor((math.sqrt(max(passed) + 1) - 1) ** 2)) if passed else None


def fit_profile(levels: Sequence[Level]) -> LatencyProfile:
    alone = levels[0]
    prompt_token_s = max(0.0, alone.first_token_s - alone.per_token_s) / alone.prompt_tokens
    sizes = [level.concurrency for level in levels]
    steps_s = [
        level.per_token_s - prompt_token_s * level.others_prompt_tokens() for level in levels
    ]
    slope_s = max(0.0, statistics.linear_regression(sizes, steps_s).slope) if levels[1:] else 0.0
    return LatencyProfile(
        step_s=max(1e-4, steps_s[0] - slope_s),
        step_per_sequence_s=slope_s,
        prompt_token_s=prompt_token_s,
        max_sequences=max(sizes),  # nothing is known beyond it
    )


def fit_error(profile: LatencyProfile, levels: Sequence[Level]) -> float:
    """The worst relative error of the profile's time per token."""

    def predicted_s(level: Level) -> float:
        prompts_s = profile.prompt_token_s * level.others_prompt_tokens()
        return profile.step_time_s(level.concurrency, 0) + prompts_s

    return max(abs(predicted_s(level) / max(level.per_token_s, 1e-9) - 1) for level in levels)
