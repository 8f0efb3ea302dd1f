"""Samples a sequence's next token from the model's logits."""

import torch
from torch import Tensor

from serve.engines.native.model import SampledToken
from serve.engines.native.schedule import SamplingParams, Sequence

_MIN_TEMPERATURE = 1e-5  # below this, sampling is greedy
# Sorting a whole vocabulary takes longer than a small model's step, so top-p tries this many first.
_TOP_P_CANDIDATES = 256


def sample(logits: Tensor, sequence: Sequence) -> SampledToken:
    sampling = sequence.sampling
    scores = _apply_penalties(logits, sequence)
    if sequence.grammar:
        forbidden = sequence.grammar.forbidden_tokens(sequence.output_tokens)[: len(logits)]
        if scores.masked_fill_(forbidden, -torch.inf).max() == -torch.inf:
            scores = logits.masked_fill(forbidden, -torch.inf)  # it ends before `min_tokens`
    if sampling.temperature < _MIN_TEMPERATURE:
        token = int(scores.argmax())
    else:
        token = _sample_randomly(scores, sampling, sequence.random_uniform())
    if not scores[token].isfinite():
        raise ArithmeticError("the model's logits are not finite; try --dtype=float32")
    if sampling.top_logprobs is None:
        return SampledToken(token)
    logprobs = logits.log_softmax(-1)  # the model's own, before penalties, as vLLM reports them
    top = logprobs.topk(min(sampling.top_logprobs, len(logprobs)))
    top_logprobs = tuple(zip(top.indices.tolist(), top.values.tolist(), strict=True))
    return SampledToken(token, float(logprobs[token]), top_logprobs)


def _apply_penalties(logits: Tensor, sequence: Sequence) -> Tensor:
    """Returns a copy of the logits with the penalties, `logit_bias` and `min_tokens` applied."""
    sampling = sequence.sampling
    scores = logits.clone()
    if sampling.repetition_penalty != 1:
        ids, penalty = torch.tensor(sequence.tokens).unique(), sampling.repetition_penalty
        scores[ids] = torch.where(scores[ids] > 0, scores[ids] / penalty, scores[ids] * penalty)
    if sequence.num_output_tokens and (sampling.presence_penalty or sampling.frequency_penalty):
        ids, counts = torch.tensor(sequence.output_tokens).unique(return_counts=True)
        scores[ids] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if sampling.logit_bias:
        scores[list(sampling.logit_bias)] += torch.tensor(list(sampling.logit_bias.values()))
    if sequence.num_output_tokens < sampling.min_tokens:
        scores[list(sampling.stop_token_ids)] = -torch.inf
    return scores


def _sample_randomly(scores: Tensor, sampling: SamplingParams, uniform: float) -> int:
    """Applies top-k, temperature, top-p and min-p, and picks the token at quantile `uniform`."""
    ids = None  # the token id of each candidate; None while they are the whole vocabulary
    if 0 < sampling.top_k < len(scores):
        scores, ids = scores.topk(sampling.top_k)
    probs = (scores / sampling.temperature).softmax(-1)
    if sampling.top_p < 1:
        sorted_probs, order = probs.topk(min(_TOP_P_CANDIDATES, len(probs)))
        if sorted_probs.sum() < sampling.top_p:
            sorted_probs, order = probs.sort(descending=True)
        nucleus_size = int((sorted_probs.cumsum(0) < sampling.top_p).sum()) + 1
        probs, order = sorted_probs[:nucleus_size], order[:nucleus_size]
        ids = order if ids is None else ids[order]
    if sampling.min_p:
        probs = probs.masked_fill(probs < sampling.min_p * probs.max(), 0)
    cumulative = probs.double().cumsum(0)
    index = int(torch.searchsorted(cumulative, uniform * cumulative[-1], right=True))
    index = min(index, len(probs) - 1)
    return index if ids is None else int(ids[index])
