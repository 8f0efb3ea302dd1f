"""Reads the prompts of a completion request: a text, a list of token ids, or a list of either."""

import re

import msgspec

from serve.api.errors import ApiError
from serve.api.json_body import JsonBody, measure

MAX_CHOICES = 1024
_LIST_OF_PROMPTS = re.compile(rb'\[[ \t\r\n]*["\[]')


async def count_prompts(body: JsonBody) -> int:
    prompt = body.raw.get("prompt")
    if prompt is None or not _LIST_OF_PROMPTS.match(memoryview(prompt)):
        return 1
    return (await measure(prompt)).items


async def split_prompts(body: JsonBody) -> list[msgspec.Raw]:
    """Returns each prompt's JSON."""
    prompt = body.raw.get("prompt")
    if prompt is None:
        return []
    if not _LIST_OF_PROMPTS.match(memoryview(prompt)):
        return [prompt]
    if await count_prompts(body) > MAX_CHOICES:
        raise too_many_choices()
    return msgspec.json.decode(prompt, type=list[msgspec.Raw])


def too_many_choices() -> ApiError:
    return ApiError(400, f"n times the prompts is over {MAX_CHOICES}.", param="prompt")
