"""Makes text from manifests and servers safe to print."""

import re

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def strip_controls(text: str) -> str:
    """Removes the control characters by which text could drive a terminal."""
    return _CONTROLS.sub("", text)
