"""Turns a request into sequences, or says why this model cannot take it."""

import secrets
from typing import Any

from serve.api.errors import ApiError, context_exceeded, no_chat_template
from serve.engines.native.model import LanguageModel
from serve.engines.native.request import ChatRequest, CompletionRequest
from serve.engines.native.sequence import Sampling, Sequence

_COMPLETION_DEFAULT_TOKENS = 16  # OpenAI's
# No vocabulary has longer tokens, so text past this is refused without tokenizing it.
_MOST_CHARACTERS_PER_TOKEN = 128
_TUNABLE = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def build_sequences(
    request: ChatRequest | CompletionRequest, model: LanguageModel
) -> list[Sequence]:
    """`n` for each prompt, in the order of their choices."""
    _require_known_tokens(list(request.logit_bias), "logit_bias", model)
    _require_known_tokens(list(request.stop_token_ids), "stop_token_ids", model)
    sequences = []
    for prompt in _encode(request, model):
        sampling = _sampling(request, len(prompt), model)
        for choice in range(request.n):
            seed = secrets.token_hex(8) if request.seed is None else f"{request.seed}/{choice}"
            sequences.append(
                Sequence(list(prompt), len(prompt), sampling, seed, request.cache_salt)
            )
    return sequences


def extend_sequence(sequence: Sequence, tokens: list[int], model: LanguageModel) -> None:
    """As if it had generated these already."""
    _require_known_tokens(tokens, "token_ids", model)
    # A smaller replica may have less room for the answer than the one that began it.
    if len(tokens) >= sequence.sampling.max_tokens:
        raise context_exceeded(model.context_tokens, "the answer so far fills it", "max_tokens")
    sequence.tokens += tokens


def _encode(request: ChatRequest | CompletionRequest, model: LanguageModel) -> list[list[int]]:
    if isinstance(request, ChatRequest):
        if not model.chat:
            raise no_chat_template()
        param, characters = "messages", sum(len(message.content) for message in request.messages)
    else:
        param, characters = "prompt", max(len(prompt) for prompt in request.prompt)
    if characters > model.context_tokens * _MOST_CHARACTERS_PER_TOKEN:
        raise context_exceeded(
            model.context_tokens, f"the prompt has {characters} characters", param
        )
    if isinstance(request, ChatRequest):
        prompts = [model.encode_chat(request)]
    else:
        prompts = [model.encode(p) if isinstance(p, str) else p for p in request.prompt]
    for prompt in prompts:
        if not prompt:
            raise ApiError(400, "The prompt is empty.", param=param)
        if len(prompt) >= model.context_tokens:
            raise context_exceeded(model.context_tokens, f"the prompt has {len(prompt)}", param)
        _require_known_tokens(prompt, param, model)
    return prompts


def _sampling(
    request: ChatRequest | CompletionRequest, length: int, model: LanguageModel
) -> Sampling:
    room = model.context_tokens - length
    asked = request.max_completion_tokens or request.max_tokens
    if asked and asked > room:
        param = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
        raise context_exceeded(
            model.context_tokens,
            f"the prompt has {length} and {param} asks for {asked} more",
            param,
        )
    if isinstance(request, ChatRequest):
        default = model.default_answer_tokens
        top_logprobs = request.top_logprobs if request.logprobs else None
    else:
        default, top_logprobs = _COMPLETION_DEFAULT_TOKENS, request.logprobs
    max_tokens = asked or min(default, room)
    if request.min_tokens > max_tokens:
        raise ApiError(400, f"min_tokens is over max_tokens, {max_tokens}.", param="min_tokens")
    tuned: dict[str, Any] = {n: v for n in _TUNABLE if (v := getattr(request, n)) is not None}
    return Sampling(
        max_tokens=max_tokens,
        min_tokens=request.min_tokens,
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        logit_bias=request.logit_bias,
        stop=tuple(request.stop),
        end_tokens=request.stop_token_ids
        | (frozenset() if request.ignore_eos else model.end_tokens),
        top_logprobs=top_logprobs,
        **{name: v for name, v in model.sampling_defaults.items() if name in _TUNABLE} | tuned,
    )


def _require_known_tokens(tokens: list[int], param: str, model: LanguageModel) -> None:
    if tokens and not 0 <= min(tokens) <= max(tokens) < model.vocabulary_size:
        message = f"{param} has a token id outside the vocabulary of {model.vocabulary_size}."
        raise ApiError(400, message, param=param)
