"""Reads the prompts of a completion request."""

from typing import Any


def prompts_of(fields: dict[str, Any]) -> list[Any]:
    """A completion's prompt is a text, a list of token ids, or a list of either."""
    prompt: Any = fields.get("prompt")
    several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
    return prompt if several else [prompt]
