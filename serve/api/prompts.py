"""Reads the prompts of a completion request."""

from typing import Any


def prompts_of(fields: dict[str, Any]) -> list[Any]:
    """Returns the prompts in `prompt`: a text, a list of token ids, or a list of either."""
    prompt = fields.get("prompt")
    if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int):
        return prompt
    return [prompt]
