"""Recognises GGUF files, each of which is a whole model, so that an address may name one."""

import re


def is_gguf(path: str) -> bool:
    return path.endswith(".gguf")


def whole_name(path: str) -> str:
    """Returns a path that is the same for all parts of a split GGUF file."""
    return re.sub(r"-\d+-of-\d+\.gguf$", ".gguf", path)
