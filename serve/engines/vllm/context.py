"""Refuses a request whose prompt and max_tokens pass the context, as OpenAI does.

vLLM lowers max_tokens instead, so the caller would get a shorter answer and no word of why.
"""

from contextlib import suppress
from typing import Any

import aiohttp

from serve.api.errors import context_exceeded
from serve.api.paths import CHAT, COMPLETIONS
from serve.api.prompts import prompts_of
from serve.api.request_context import RequestContext

# A prompt has fewer tokens than its request has bytes, but for what a chat template adds.
_TEMPLATE_TOKENS = 2048
_PROMPT_FIELDS = (
    "model",
    "messages",
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "add_special_tokens",
    "chat_template_kwargs",
)


async def require_room(
    session: aiohttp.ClientSession,
    url: str,
    ctx: RequestContext,
    fields: dict[str, Any],
    context_tokens: int,
) -> None:
    """Whatever else is wrong with the request is left for vLLM to say."""
    if ctx.path not in (CHAT, COMPLETIONS):
        return
    param = "max_completion_tokens" if fields.get("max_completion_tokens") else "max_tokens"
    asked = fields.get(param)
    if not isinstance(asked, int) or fields.get("truncate_prompt_tokens"):
        return
    if len(ctx.body) + _TEMPLATE_TOKENS + asked <= context_tokens:
        return
    shared = {name: fields[name] for name in _PROMPT_FIELDS if name in fields}
    for prompt in [None] if ctx.path == CHAT else prompts_of(fields):
        if isinstance(prompt, list):
            length = len(prompt)
        else:
            length = await _count(session, url, shared | ({"prompt": prompt} if prompt else {}))
        if length and length + asked > context_tokens:
            detail = f"the prompt has {length} and {param} asks for {asked} more"
            raise context_exceeded(context_tokens, detail, param)


async def _count(session: aiohttp.ClientSession, url: str, request: dict[str, Any]) -> int:
    with suppress(aiohttp.ClientError):
        async with session.post(f"{url}/tokenize", json=request, raise_for_status=True) as response:
            return int((await response.json())["count"])
    return 0
