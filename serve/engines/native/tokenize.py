"""Answers the routes that only run the tokenizer. As in vLLM, the context does not limit them."""

from typing import Annotated

import orjson
from pydantic import FailFast, StrictInt

from serve.api.errors import ApiError, no_chat_template
from serve.engines.native.anthropic_request import TokenCountRequest
from serve.engines.native.model import TextModel
from serve.engines.native.request import ChatRequest
from serve.engines.native.sequences import require_in_vocabulary
from serve.engines.native.validation import MAX_PROMPT_VALUES, RequestBody

_MAX_TEXT_BYTES = 1 << 20  # a tokenizer takes over a hundred times as much memory


class TokenizeTextRequest(RequestBody):
    """The body of POST /tokenize, with a prompt."""

    prompt_fields = ("prompt",)

    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatRequest(ChatRequest):
    """The body of POST /tokenize, with messages."""

    return_token_strs: bool = False


class DetokenizeRequest(RequestBody):
    """The body of POST /detokenize."""

    prompt_fields = ("tokens",)

    tokens: Annotated[list[StrictInt], FailFast()]


def tokenize(request: TokenizeTextRequest | TokenizeChatRequest, model: TextModel) -> bytes:
    tokens = _encode(request, model)
    strings = model.token_strings(tokens) if request.return_token_strs else None
    answer = {"count": len(tokens), "max_model_len": model.context_tokens}
    return orjson.dumps(answer | {"tokens": tokens, "token_strs": strings})


def count_tokens(request: TokenCountRequest, model: TextModel) -> bytes:
    return orjson.dumps({"input_tokens": len(_encode(request.to_chat(), model))})


def detokenize(request: DetokenizeRequest, model: TextModel) -> bytes:
    require_in_vocabulary(request.tokens, "tokens", model)
    return orjson.dumps({"prompt": model.decode(request.tokens, skip_special_tokens=False)})


def _encode(request: TokenizeTextRequest | ChatRequest, model: TextModel) -> list[int]:
    if isinstance(request, ChatRequest):
        if not model.chat:
            raise no_chat_template()
        param, texts = "messages", [text for m in request.messages for text in m.texts]
    else:
        param, texts = "prompt", [request.prompt]
    if sum(len(text[: _MAX_TEXT_BYTES + 1].encode()) for text in texts) > _MAX_TEXT_BYTES:
        raise _too_long(param, f"{_MAX_TEXT_BYTES >> 20} MiB of text")
    if isinstance(request, ChatRequest):
        tokens = model.encode_chat(request)
    else:
        tokens = model.encode(request.prompt, request.add_special_tokens)
    if len(tokens) > MAX_PROMPT_VALUES:
        raise _too_long(param, f"{MAX_PROMPT_VALUES:,} tokens")
    return tokens


def _too_long(param: str, limit: str) -> ApiError:
    message = f"{param} has over {limit}, which is this engine's limit; the vllm engine takes more."
    return ApiError(400, message, param=param)
