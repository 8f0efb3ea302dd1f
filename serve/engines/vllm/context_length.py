"""Rejects a request whose prompt and max_tokens exceed the context length, as OpenAI does.

vLLM lowers max_tokens instead, so the caller would get a shorter answer without being told why.
"""

from contextlib import suppress
from typing import Any

import aiohttp

from serve.api.errors import context_exceeded
from serve.api.paths import CHAT, COMPLETIONS
from serve.api.prompts import prompts_of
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


async def require_fits_context(
    session: aiohttp.ClientSession,
    url: str,
    ctx: RequestContext,
    fields: dict[str, Any],
    context_tokens: int,
) -> None:
    """Raises `context_exceeded` if the request is too long. Other faults are left to vLLM."""
    if ctx.path not in (CHAT, COMPLETIONS):
        return
    param = "max_completion_tokens" if fields.get("max_completion_tokens") else "max_tokens"
    max_tokens = fields.get(param)
    if not isinstance(max_tokens, int) or fields.get("truncate_prompt_tokens"):
        return
    # A prompt has fewer tokens than its request has bytes, apart from what a chat template adds.
    # So most requests need no tokenizing.
    if len(ctx.body) + _MAX_CHAT_TEMPLATE_TOKENS + max_tokens <= context_tokens:
        return
    tokenize_fields = {name: fields[name] for name in _TOKENIZE_FIELDS if name in fields}
    prompts = [None] if ctx.path == CHAT else prompts_of(fields)  # a chat's is in `messages`
    for prompt in prompts:
        if isinstance(prompt, list):
            prompt_tokens = len(prompt)
        else:
            request = tokenize_fields | {"prompt": prompt} if prompt else tokenize_fields
            prompt_tokens = await _count_tokens(session, url, request)
        if prompt_tokens and prompt_tokens + max_tokens > context_tokens:
            detail = f"the prompt has {prompt_tokens} and {param} asks for {max_tokens} more"
            raise context_exceeded(context_tokens, detail, param)


async def _count_tokens(session: aiohttp.ClientSession, url: str, request: dict[str, Any]) -> int:
    """Asks vLLM for the length of a prompt. Returns 0 if it cannot say."""
    with suppress(aiohttp.ClientError):
        async with session.post(f"{url}/tokenize", json=request, raise_for_status=True) as response:
            return int((await response.json())["count"])
    return 0
