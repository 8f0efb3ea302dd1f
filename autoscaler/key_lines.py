"""Parses one line of a list of API keys. No message quotes the line, which holds a secret."""

import re
from collections.abc import Sequence
from datetime import UTC, date, datetime, timedelta
from typing import cast, get_args

from headrace_core.errors import closest
from manifests.kinds.inference_service.api_key_sources import API_KEY_PATTERN, API_KEY_RULE
from serve.protocol import ApiKey, Limits, Priority, token_digest

_MAX_NAME_CHARACTERS = 64
_LIMITS = ("rpm", "tpm", "concurrency", "daily-tokens")  # in the order of `Limits`
_OPTIONS = ("name", "priority", *_LIMITS, "expires")
_COUNT = re.compile(r"[0-9]{1,15}|[0-9]{1,3}([,_][0-9]{3}){1,4}")


def parse_key_line(words: Sequence[str]) -> ApiKey:
    """Reads a key and its options, such as `name=search rpm=600`. Raises `ValueError`."""
    key, *stated = words
    if not API_KEY_PATTERN.fullmatch(key):
        raise ValueError(API_KEY_RULE)
    if key.partition("=")[0] in _OPTIONS and "=" in key:
        raise ValueError("expected a key before the options")
    options: dict[str, str] = {}
    for position, word in enumerate(stated, 2):
        option, has_value, value = word.partition("=")
        if option not in _OPTIONS or not has_value:
            meant = closest(option, _OPTIONS)
            fix = f"write {meant}=VALUE" if meant else f"use {'=, '.join(_OPTIONS)}="
            raise ValueError(f"word {position} is not an option; {fix}")
        if option in options:
            raise ValueError(f"{option} is given twice")
        options[option] = value
    priority = options.get("priority", "normal")
    if priority not in get_args(Priority):
        raise ValueError("priority must be high, normal or low")
    return ApiKey(
        digest=token_digest(key),
        priority=cast(Priority, priority),
        name=_name(options["name"]) if "name" in options else "",
        limits=Limits._make(_count(o, options[o]) if o in options else None for o in _LIMITS),
        expires_s=_expiry_s(options["expires"]) if "expires" in options else None,
    )


def _name(text: str) -> str:
    if not 0 < len(text) <= _MAX_NAME_CHARACTERS or not text.isprintable() or "\ufffd" in text:
        raise ValueError(f"name must be 1 to {_MAX_NAME_CHARACTERS} printable characters, in UTF-8")
    return text


def _count(option: str, text: str) -> int:
    if not _COUNT.fullmatch(text) or not text.strip("0,_"):
        raise ValueError(f"{option} must be a whole number above 0; leave it out for no limit")
    return int(re.sub("[,_]", "", text))


def _expiry_s(text: str) -> float:
    """Returns the Unix time of a moment, or of the end of a date. Both are in UTC by default."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError("expires must be a date, such as 2027-06-30, or a time on one") from None
    is_date = len(text) <= len(date.max.isoformat())
    start_s = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return start_s + (timedelta(days=1).total_seconds() if is_date else 0)
