"""Makes text from manifests and servers safe to print."""

import re

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def abridge(text: str, limit: int) -> str:
    """Cuts the middle out of text that is longer than `limit`, since a fix comes at the end."""
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]}...{text[-(limit - limit // 2 - 3) :]}"


def strip_controls(text: str) -> str:
    """Removes the control characters by which text could drive a terminal."""
    return _CONTROLS.sub("", text)
