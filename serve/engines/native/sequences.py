"""Turns a request into the sequences that the batcher runs, and rejects one that cannot fit."""

import secrets
from typing import Any

from serve.api.errors import ApiError, context_exceeded, no_chat_template
from serve.engines.native.model import LanguageModel, TextModel
from serve.engines.native.request import ChatRequest, CompletionRequest
from serve.engines.native.schedule import SamplingParams, Sequence

_COMPLETION_DEFAULT_MAX_TOKENS = 16  # OpenAI's
# No vocabulary has longer tokens, so text past this is rejected without tokenizing it.
_MAX_CHARACTERS_PER_TOKEN = 128
# These come from the model's generation_config.json when a request leaves them out.
_PARAMS_WITH_MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def build_sequences(
    request: ChatRequest | CompletionRequest, model: LanguageModel
) -> list[Sequence]:
    """Returns `n` sequences for each prompt, in the order of the response's choices."""
    require_in_vocabulary(list(request.logit_bias), "logit_bias", model)
    require_in_vocabulary(list(request.stop_token_ids), "stop_token_ids", model)
    sequences = []
    for prompt in _tokenize_prompts(request, model):
        sampling = _sampling_params(request, len(prompt), model)
        for choice in range(request.n):
            seed = secrets.token_hex(8) if request.seed is None else f"{request.seed}/{choice}"
            sequence = Sequence(
                tokens=list(prompt),
                num_prompt_tokens=len(prompt),
                sampling=sampling,
                seed=seed,
                cache_salt=request.cache_salt,
            )
            if isinstance(request, ChatRequest) and request.may_call_tools:
                sequence.tool_parser = model.tool_parser(request)
            sequences.append(sequence)
    if request.forced_functions or request.output_schema is not None:
        model.constrain(request, sequences)
    return sequences


def resume_sequence(sequence: Sequence, tokens: list[int], model: LanguageModel) -> None:
    """Appends the tokens that another replica has delivered, as if this one had generated them."""
    require_in_vocabulary(tokens, "token_ids", model)
    # This replica may have a shorter context than the one that began the answer.
    if len(tokens) >= sequence.sampling.max_tokens:
        raise context_exceeded(model.context_tokens, "the answer so far fills it", "max_tokens")
    sequence.tokens += tokens


def _tokenize_prompts(
    request: ChatRequest | CompletionRequest, model: LanguageModel
) -> list[list[int]]:
    """Returns the tokens of each prompt, and rejects a prompt that is empty or too long."""
    if isinstance(request, ChatRequest):
        if not model.chat:
            raise no_chat_template()
        texts = (text for message in request.messages for text in message.texts)
        param, characters = "messages", sum(map(len, texts))
    else:
        param, characters = "prompt", max(len(prompt) for prompt in request.prompt)
    require_short_text(characters, param, model)
    if isinstance(request, ChatRequest):
        prompts = [model.encode_chat(request)]
    else:
        prompts = [model.encode(p) if isinstance(p, str) else p for p in request.prompt]
    for prompt in prompts:
        if not prompt:
            raise ApiError(400, "The prompt is empty.", param=param)
        if len(prompt) >= model.context_tokens:
            raise context_exceeded(
                model.context_tokens, f"the prompt has at least {len(prompt)}", param
            )
        require_in_vocabulary(prompt, param, model)
    return prompts


def _sampling_params(
    request: ChatRequest | CompletionRequest, prompt_tokens: int, model: LanguageModel
) -> SamplingParams:
    """Merges the request's settings with the model's defaults, and checks that the output fits."""
    remaining_tokens = model.context_tokens - prompt_tokens
    requested_tokens = request.max_completion_tokens or request.max_tokens
    if requested_tokens and requested_tokens > remaining_tokens:
        param = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
        detail = f"the prompt has {prompt_tokens} and {param} asks for {requested_tokens} more"
        raise context_exceeded(model.context_tokens, detail, param)
    if isinstance(request, ChatRequest):
        default_max_tokens = model.default_max_tokens
        top_logprobs = request.top_logprobs if request.logprobs else None
    else:
        default_max_tokens = _COMPLETION_DEFAULT_MAX_TOKENS
        top_logprobs = request.logprobs
    max_tokens = requested_tokens or min(default_max_tokens, remaining_tokens)
    if request.min_tokens > max_tokens:
        raise ApiError(400, f"min_tokens is over max_tokens, {max_tokens}.", param="min_tokens")

    stop_token_ids = request.stop_token_ids
    if not request.ignore_eos:
        stop_token_ids |= model.stop_token_ids
    optional_params: dict[str, Any] = {}
    for name in _PARAMS_WITH_MODEL_DEFAULTS:
        if getattr(request, name) is not None:
            optional_params[name] = getattr(request, name)
        elif name in model.sampling_defaults:
            optional_params[name] = model.sampling_defaults[name]
    return SamplingParams(
        max_tokens=max_tokens,
        min_tokens=request.min_tokens,
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        logit_bias=request.logit_bias,
        stop=tuple(request.stop),
        stop_token_ids=stop_token_ids,
        top_logprobs=top_logprobs,
        **optional_params,
    )


def require_short_text(characters: int, param: str, model: TextModel) -> None:
    """Rejects, without tokenizing it, a text that cannot fit in the context."""
    if characters > model.context_tokens * _MAX_CHARACTERS_PER_TOKEN:
        detail = f"the prompt has {characters} characters"
        raise context_exceeded(model.context_tokens, detail, param)


def require_in_vocabulary(tokens: list[int], param: str, model: TextModel) -> None:
    if tokens and (min(tokens) < 0 or max(tokens) >= model.vocabulary_size):
        message = f"{param} has a token id outside the vocabulary of {model.vocabulary_size}."
        raise ApiError(400, message, param=param)
