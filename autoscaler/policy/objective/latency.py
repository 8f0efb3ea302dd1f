"""Predicts a replica's latency and throughput from its step time and the mix of its requests."""

import math
from collections.abc import Sequence
from copy import copy
from typing import NamedTuple

from autoscaler.policy.objective.batch_curve import BatchBin, BatchCurve
from autoscaler.policy.objective.config import CONFIG
from autoscaler.policy.objective.requests import RequestMix
from autoscaler.policy.objective.step_time import StepTime

_STEP_WAIT_SPREAD = 1 / math.sqrt(12)  # the deviation of a wait that is uniform over one step


class Prediction(NamedTuple):
    """A mean latency, and the scale on which single requests stray from it."""

    mean_s: float
    spread_s: float

    def residual(self, latency_s: float) -> float:
        return (latency_s - self.mean_s) / self.spread_s


class LatencyModel:
    """Gives latencies at a `batch`, which is the number of requests on a replica, at least 1."""

    def __init__(self, fit: StepTime, bins: Sequence[BatchBin], mix: RequestMix) -> None:
        self.mix = mix
        self._prefill_token_s = fit.prefill_token_s
        self._step_s = BatchCurve(bins, fit, mix.context_tokens).step_s
        # Each request in the batch stands for one prefill in every `output_tokens` steps.
        self._prefill_s = fit.prefill_token_s * mix.prefill_tokens / mix.output_tokens
        self._idle_step_s = self._step_s(1)

    def with_prefill_times(self, factor: float) -> "LatencyModel":
        """Returns the model for more prefill in the batch, with the same range of prompts."""
        model = copy(self)
        model._prefill_s *= factor
        return model

    def duration_s(self, batch: float) -> float:
        """Returns the mean time from a request's admission to its last token."""
        return self.mix.output_tokens * (self._step_s(batch) + self._prefill_s * batch)

    def requests_per_s(self, concurrency: float) -> float:
        """Returns the throughput of a replica, by Little's law."""
        return concurrency / self.duration_s(max(1, concurrency))

    def tpot(self, batch: float) -> Prediction:
        """Predicts a request's mean time for each token after the first."""
        mean_s = self._step_s(batch) + self._prefill_s * (batch - 1)
        others_s = max(0, mean_s - self._idle_step_s) / math.sqrt(max(1, batch - 1))
        return Prediction(mean_s, others_s + CONFIG.jitter_share * mean_s)

    def prefill_s(self, tokens: float) -> float:
        return self._prefill_token_s * tokens

    def ttft_less_prefill(self, batch: float) -> Prediction:
        """Predicts the time to the first token, without the request's own `prefill_s`.

        That is its own step, the rest of the step under way, and an M/G/1 queue of prefills.
        """
        step_s, others = self._step_s(batch), batch - 1
        under_way_s = step_s * min(1, others)
        prefills_ahead = min(others, self._prefill_s * others / step_s)
        ahead_s = self.prefill_s(self.mix.prefill_ahead_tokens)
        mean_s = step_s + under_way_s / 2 + prefills_ahead * ahead_s
        queue_spread_s = ahead_s * math.sqrt(prefills_ahead * (1 + prefills_ahead))
        jitter_s = CONFIG.jitter_share * (step_s + self.prefill_s(self.mix.prefill_tokens))
        return Prediction(mean_s, queue_spread_s + _STEP_WAIT_SPREAD * under_way_s + jitter_s)
