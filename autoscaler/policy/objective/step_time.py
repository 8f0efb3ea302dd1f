"""Fits an engine's step time to the timings of its requests, by non-negative least squares.

A request gives two spans, before its first token and after it. Each took its number of steps times
the step time, plus the time of whatever the replica prefilled meanwhile. The fit tells the cost of
prompts and contexts from that of the batch, for which `batch_curve` is the guide where it has data.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from operator import mul
from typing import NamedTuple

from autoscaler.policy.objective.config import CONFIG
from serve.protocol import RequestTiming

_TERMS = 4
# The sums of products of the terms and the time, as the upper triangle of their matrix.
_PAIRS = tuple(itertools.combinations_with_replacement(range(_TERMS + 1), 2))
MOMENTS = len(_PAIRS)


class StepTime(NamedTuple):
    """The parts of the time of one engine step."""

    fixed_s: float
    sequence_s: float  # for each request in the batch
    prefill_token_s: float  # for each prompt token that is computed
    context_token_s: float  # for each token in the KV cache of the batch


class StepTimeFit:
    """Keeps the weighted sums from which the fit is solved. They are all that must be stored."""

    def __init__(self, moments: Sequence[float] = (0.0,) * MOMENTS, requests: float = 0) -> None:
        self.moments = list(moments)
        self.requests = requests  # how many stand behind the sums

    def add(self, timings: Sequence[RequestTiming], context_tokens: float) -> None:
        """Adds requests whose batches had this mean context, and ages the earlier ones."""
        rows = []
        for timing in timings:
            for steps, prefill_tokens, span_s in spans(timing):
                sequences = steps * timing.batch
                row = steps, sequences, prefill_tokens, sequences * context_tokens, span_s
                rows.append([value / (steps + CONFIG.row_noise_steps) for value in row])
        kept = math.exp(-len(timings) / CONFIG.fit_memory_requests)
        columns = list(zip(*rows, strict=True))
        self.moments = [
            kept * moment + sum(map(mul, columns[i], columns[j]))
            for moment, (i, j) in zip(self.moments, _PAIRS, strict=True)
        ]
        self.requests = kept * self.requests + len(timings)

    def solve(self) -> StepTime:
        """Returns the best fit that has no negative part. There must have been a request."""
        moment = dict(zip(_PAIRS, self.moments, strict=True))
        norms = [math.sqrt(moment[i, i]) for i in range(_TERMS + 1)]
        terms = [i for i in range(_TERMS) if norms[i]]
        # Scaled to unit length, each unknown is its term's share of the time.
        prior_weight = CONFIG.prior_requests / self.requests
        equations = {
            i: [
                moment[min(i, j), max(i, j)] / (norms[i] * norms[j] or 1) for j in range(_TERMS + 1)
            ]
            for i in terms
        }
        for i in terms:
            equations[i][i] += prior_weight
            equations[i][-1] += prior_weight * CONFIG.prior_shares[i]
        # The best non-negative solution is the best unconstrained one on some subset of the terms.
        best: dict[int, float] = {}
        most_explained = 0.0
        for size in range(1, len(terms) + 1):
            for subset in itertools.combinations(terms, size):
                shares = _solve([[equations[i][j] for j in (*subset, -1)] for i in subset])
                explained = sum(s * equations[i][-1] for i, s in zip(subset, shares, strict=True))
                if min(shares) >= 0 and explained > most_explained:
                    best, most_explained = dict(zip(subset, shares, strict=True)), explained
        return StepTime._make(best.get(i, 0) * norms[-1] / (norms[i] or 1) for i in range(_TERMS))


def spans(timing: RequestTiming) -> Iterator[tuple[float, float, float]]:
    """Yields the steps, the prefilled tokens and the seconds of each span of a request."""
    # On a busy replica, a request first waits for the rest of the step under way.
    first_steps = 1 + min(1, timing.batch - 1) / 2
    later_steps = timing.output_tokens - 1
    before, after = timing.prefill_before_tokens, timing.prefill_after_tokens
    if timing.first_token_s is None or later_steps < 1:
        yield first_steps + later_steps, before + after, timing.total_s
    else:
        yield first_steps, before, timing.first_token_s
        yield later_steps, after, timing.total_s - timing.first_token_s


def _solve(rows: list[list[float]]) -> list[float]:
    """Solves a positive definite system, given with its right-hand side, by elimination."""
    for index in range(len(rows)):
        pivot = rows[index][index]
        if pivot <= 0:  # stored sums may have been edited
            return [-1.0] * len(rows)
        unit = [value / pivot for value in rows[index]]
        rows = [[a - row[index] * b for a, b in zip(row, unit, strict=True)] for row in rows]
        rows[index] = unit
    return [row[-1] for row in rows]
