"""Reads the command line of a user's own server, so that Headrace's engine can stand in for it."""

import re
import shlex
from itertools import takewhile

from manifests.kinds.inference_service.schema import Container, ModelSpec
from manifests.parse.flags import split_flags

_KNOWN = re.compile("vllm|huggingfaceserver", re.IGNORECASE)
# Other servers' flags would stop our engines. These only say what is served.
_NAMING = ("model", "model-id", "model-name", "served-model-name", "lora-modules")
_ITS_OWN = (
    "image",
    "command",
    "working_dir",
    "ports",
    "lifecycle",
    "startup_probe",
    "readiness_probe",
    "liveness_probe",
)


def speaks_openai(server: Container) -> bool:
    """Whether it is known to."""
    return bool(_KNOWN.search(" ".join([server.image or "", *server.command, *server.args])))


def server_flags(server: Container) -> list[str]:
    words = [*server.command, *server.args]
    if len(words) > 2 and re.fullmatch(r"(.*/)?(ba)?sh", words[0]) and words[1].endswith("c"):
        words = [*_in_script(words[2]), *words[4:]]  # the word after a script is its $0
    words = [word for word in words if word != "--"]
    before = list(takewhile(lambda word: word[:1] != "-" or word in ("-m", "-u"), words))
    takes_ours = speaks_openai(server)
    # vLLM's image has `vllm serve` as its entry point.
    positional = before[-2:-1] == ["serve"] or (
        takes_ours and not server.command and len(before) == 1
    )
    flags = [f"--model={before[-1]}"] if positional else []
    for flag in split_flags(words[len(before) :]):
        # What a shell would have filled in cannot be known here.
        known = not re.search(r"\$[{\w]", " ".join(flag.values)) and " " not in flag.name
        if known and (takes_ours or flag.name in _NAMING):
            flags += flag.written
    return flags


def without_server(model: ModelSpec) -> ModelSpec:
    """The same model and flags, for a replica of our own."""
    fields = model.model_dump(by_alias=True, exclude_unset=True, exclude=set(_ITS_OWN))
    return ModelSpec.model_validate(fields | {"args": server_flags(model)})


def _in_script(script: str) -> list[str]:
    """The words of the command that starts the server."""
    for line in reversed(script.replace("\\\n", " ").splitlines()):
        if start := re.search(r"vllm\s+serve|vllm\.entrypoints|-m\s+huggingfaceserver", line):
            words = shlex.shlex(line[start.start() :], posix=True, punctuation_chars=True)
            words.whitespace_split = True
            try:
                command = list(takewhile(lambda word: word.strip(";&|<>"), words))
            except ValueError:  # a quotation that goes on in the next line
                return []
            return [word for word in command if word != "$@"]
    return []
