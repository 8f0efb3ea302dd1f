"""Chooses a sequence's next token from the model's scores."""

import torch
from torch import Tensor

from serve.engines.native.sequence import Sampling, Sequence, Token

_GREEDY_BELOW = 1e-5
# Sorting a whole vocabulary takes longer than a small model's step; this many mostly suffice.
_NUCLEUS_GUESS = 256


def sample(logits: Tensor, sequence: Sequence) -> Token:
    sampling = sequence.sampling
    scores = _adjust(logits, sequence)
    if sampling.temperature < _GREEDY_BELOW:
        token = int(scores.argmax())
    else:
        token = _draw(scores, sampling, sequence.draw())
    if not scores[token].isfinite():
        raise ArithmeticError("the model's scores are not finite; try --dtype=float32")
    if sampling.top_logprobs is None:
        return Token(token)
    logprobs = logits.log_softmax(-1)  # the model's own, before penalties, as vLLM reports them
    top = logprobs.topk(min(sampling.top_logprobs, len(logprobs)))
    alternatives = tuple(zip(top.indices.tolist(), top.values.tolist(), strict=True))
    return Token(token, float(logprobs[token]), alternatives)


def _adjust(logits: Tensor, sequence: Sequence) -> Tensor:
    sampling = sequence.sampling
    scores = logits.clone()
    if (penalty := sampling.repetition_penalty) != 1:
        seen = torch.tensor(sequence.tokens).unique()
        scores[seen] = torch.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
    if sequence.generated and (sampling.presence_penalty or sampling.frequency_penalty):
        generated = torch.tensor(sequence.tokens[sequence.prompt_length :])
        seen, counts = generated.unique(return_counts=True)
        scores[seen] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if sampling.logit_bias:
        scores[list(sampling.logit_bias)] += torch.tensor(list(sampling.logit_bias.values()))
    if sequence.generated < sampling.min_tokens:
        scores[list(sampling.end_tokens)] = -torch.inf
    return scores


def _draw(scores: Tensor, sampling: Sampling, uniform: float) -> int:
    ids = None
    if 0 < sampling.top_k < len(scores):
        scores, ids = scores.topk(sampling.top_k)
    chances = (scores / sampling.temperature).softmax(-1)
    if sampling.top_p < 1:
        top, order = chances.topk(min(_NUCLEUS_GUESS, len(chances)))
        if top.sum() < sampling.top_p:
            top, order = chances.sort(descending=True)
        kept = int((top.cumsum(0) < sampling.top_p).sum()) + 1
        chances, ids = top[:kept], order[:kept] if ids is None else ids[order[:kept]]
    if sampling.min_p:
        chances = chances * (chances >= sampling.min_p * chances.max())
    cumulative = chances.double().cumsum(0)
    index = int(torch.searchsorted(cumulative, uniform * cumulative[-1], right=True))
    index = min(index, len(chances) - 1)
    return index if ids is None else int(ids[index])
