"""Which requests share a prompt prefix, so that they can go where it is cached.

Only the request is looked at, so every gateway comes to the same answer.
"""

import hashlib
from typing import Any

import orjson

# About a thousand tokens. Less would lump together all conversations that follow one preamble;
# more would part the turns of a conversation that is sent as a single growing prompt.
_OPENING_CHARACTERS = 4096
# A shorter prefix is read again in milliseconds, which is not worth an uneven load.
_WORTH_SHARING_CHARACTERS = 1024
_INSTRUCTING = ("system", "developer")


def prefix_hashes(fields: dict[str, Any]) -> tuple[int, ...]:
    """Hashes, in the order to try: of a long system prompt, and of the conversation's opening."""
    shared = [fields.get("tools"), fields.get("instructions")]
    turns = fields.get("messages") or fields.get("input")
    if turns and isinstance(turns, list) and isinstance(turns[0], dict):
        opening = None
        for turn in turns:
            if not isinstance(turn, dict) or turn.get("role") not in _INSTRUCTING:
                opening = turn.get("content") if isinstance(turn, dict) else turn
                break
            shared.append(turn.get("content"))
    elif len(opening := _head(fields.get("prompt") or turns)) < _WORTH_SHARING_CHARACTERS:
        opening = None
    preamble = "".join(map(_head, shared))
    # Neither another adapter nor another salt can use the same cache entries.
    scope = _head(fields.get("model")) + _head(fields.get("cache_salt"))
    hashes = []
    if len(preamble) >= _WORTH_SHARING_CHARACTERS:
        hashes.append(stable_hash(scope + preamble[:_OPENING_CHARACTERS]))
    if opening:
        hashes.append(stable_hash(scope + preamble + _head(opening)))
    return tuple(hashes)


def stable_hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest())


def _head(value: Any) -> str:
    if not value:
        return ""
    text = value if isinstance(value, str) else orjson.dumps(value).decode()
    return text[:_OPENING_CHARACTERS]
