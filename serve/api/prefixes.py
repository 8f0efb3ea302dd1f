"""Hashes the start of a request's prompt, for prefix routing.

Only the request is looked at, so every gateway computes the same hashes. Gateways of different
releases run side by side, so what is hashed must not change.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import orjson

# About a thousand tokens. Less would lump together all conversations that follow one preamble;
# more would separate the turns of a conversation that is sent as a single growing prompt.
_MAX_HASHED_CHARACTERS = 4096
# The prefill of a shorter prefix takes milliseconds, which is not worth an uneven load.
_MIN_PREFIX_CHARACTERS = 1024
_SYSTEM_ROLES = ("system", "developer")


def prefix_hashes(fields: Mapping[str, Any]) -> tuple[int, ...]:
    """Returns up to two hashes, in the order in which the balancer tries them.

    The first is of the preamble (tools, instructions and system messages), if that is long. The
    second also covers the first other message, or a long prompt, and so identifies a conversation.
    The request is not validated yet, so its fields may have any shape.
    """
    preamble_parts = [fields.get("tools"), fields.get("instructions")]
    first_message = None
    messages = fields.get("messages") or fields.get("input")
    if messages and isinstance(messages, list) and isinstance(messages[0], dict):
        for message in messages:
            if not isinstance(message, dict):
                first_message = message
                break
            if message.get("role") not in _SYSTEM_ROLES:
                first_message = message.get("content")
                break
            preamble_parts.append(message.get("content"))
    else:
        prompt = _leading_text(fields.get("prompt") or messages)
        if len(prompt) >= _MIN_PREFIX_CHARACTERS:
            first_message = prompt
    preamble = "".join(map(_leading_text, preamble_parts))
    # Neither another adapter nor another salt can use the same cache entries.
    scope = _leading_text(fields.get("model")) + _leading_text(fields.get("cache_salt"))
    hashes = []
    if len(preamble) >= _MIN_PREFIX_CHARACTERS:
        hashes.append(stable_hash(scope + preamble[:_MAX_HASHED_CHARACTERS]))
    if first_message:
        hashes.append(stable_hash(scope + preamble + _leading_text(first_message)))
    return tuple(hashes)


def stable_hash(text: str) -> int:
    """Returns a 64-bit hash that, unlike `hash`, is the same in every process."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def _leading_text(value: Any) -> str:
    """Returns the start of a string, or of any other value's JSON."""
    if not value:
        return ""
    try:
        text = value if isinstance(value, str) else orjson.dumps(value).decode()
    except orjson.JSONEncodeError:  # a number past 64 bits, which is left to the engine
        return ""
    return text[:_MAX_HASHED_CHARACTERS]
