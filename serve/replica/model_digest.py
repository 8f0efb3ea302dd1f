"""Names what decides a replica's tokens, so that a stream can be resumed in another revision."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from manifests.parse.command_line import split_flags

# vLLM's flags that change the weights, the tokenizer, the chat template or how output is parsed.
_MODEL_FLAGS = (
    "chat-template",
    "chat-template-content-format",
    "code-revision",
    "config",
    "config-format",
    "default-chat-template-kwargs",
    "hf-config-path",
    "hf-overrides",
    "lora-modules",
    "model",
    "quantization",
    "reasoning-parser",
    "revision",
    "tokenizer",
    "tokenizer-mode",
    "tokenizer-revision",
)
_MAX_FILE_BYTES = 1 << 20


def model_digest(engine: str, weights: str, args: Sequence[str]) -> str:
    """Returns a hash of an engine's name, its weights' digest, and its flags that concern them."""
    flags = [
        (flag.name, [_content(value) for value in flag.values])
        for flag in split_flags(args)
        # vLLM takes any unambiguous start of a flag's name, and `--name.key` for a part of one.
        if any(name.startswith(flag.name.partition(".")[0]) for name in _MODEL_FLAGS)
    ]
    return hashlib.sha256(json.dumps([engine, weights, sorted(flags)]).encode()).hexdigest()[:32]


def _content(value: str) -> str:
    """Returns the start of the file that a flag's value names, such as a template, or the value."""
    with suppress(OSError, ValueError), Path(value).open("rb") as file:
        return file.read(_MAX_FILE_BYTES).hex()
    return value
