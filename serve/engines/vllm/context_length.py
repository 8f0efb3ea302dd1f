"""Rejects a request whose prompt and max_tokens exceed the context length, as OpenAI does.

vLLM lowers max_tokens instead, so the caller would get a shorter answer without being told why.
"""

from contextlib import suppress

import aiohttp
import msgspec

from serve.api.errors import context_exceeded
from serve.api.json_body import JsonBody, measure
from serve.api.paths import CHAT, COMPLETIONS
from serve.api.prompts import split_prompts
from serve.api.request_context import RequestContext

_MAX_CHAT_TEMPLATE_TOKENS = 2048
_TOKENIZE_FIELDS = (
    "model",
    "messages",
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "add_special_tokens",
    "chat_template_kwargs",
)


class _Tokenized(msgspec.Struct):
    count: int  # the answer also has every token, which is not decoded


async def require_fits_context(
    session: aiohttp.ClientSession,
    url: str,
    ctx: RequestContext,
    body: JsonBody,
    context_tokens: int,
) -> None:
    """Raises `context_exceeded` if the request is too long. Other faults are left to vLLM."""
    if ctx.path not in (CHAT, COMPLETIONS):
        return
    param = "max_completion_tokens" if body.get("max_completion_tokens") else "max_tokens"
    max_tokens = body.get(param)
    if not isinstance(max_tokens, int) or body.get("truncate_prompt_tokens"):
        return
    # A prompt has fewer tokens than its request has bytes, apart from what a chat template adds.
    # So most requests need no tokenizing.
    if len(ctx.body) + _MAX_CHAT_TEMPLATE_TOKENS + max_tokens <= context_tokens:
        return
    request = {name: body.raw[name] for name in _TOKENIZE_FIELDS if name in body}
    prompts = [None] if ctx.path == CHAT else await split_prompts(body)  # a chat's is in `messages`
    for prompt in prompts:
        if prompt is not None and memoryview(prompt)[0] == ord("["):
            prompt_tokens = (await measure(prompt)).items
        else:
            with_prompt = request if prompt is None else request | {"prompt": prompt}
            prompt_tokens = await _count_tokens(session, url, msgspec.json.encode(with_prompt))
        if prompt_tokens and prompt_tokens + max_tokens > context_tokens:
            detail = f"the prompt has {prompt_tokens} and {param} asks for {max_tokens} more"
            raise context_exceeded(context_tokens, detail, param)


async def _count_tokens(session: aiohttp.ClientSession, url: str, request: bytes) -> int:
    """Asks vLLM for the length of a prompt. Returns 0 if it cannot say."""
    headers = {"content-type": "application/json"}
    with suppress(aiohttp.ClientError, msgspec.DecodeError):
        async with session.post(f"{url}/tokenize", data=request, headers=headers) as response:
            return msgspec.json.decode(await response.read(), type=_Tokenized).count
    return 0
