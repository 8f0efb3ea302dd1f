"""Reads the `args` and `command` of the model's container.

For Headrace's own engine, it separates the flags that Headrace reads from those for the engine.
For a custom container, it finds the server's flags, even inside a shell script.
"""

import re
import shlex
from dataclasses import dataclass, field
from itertools import takewhile

from headrace_core.errors import BadField, FieldPath
from manifests.kinds.inference_service.schema import ModelSpec
from manifests.kinds.inference_service.server_inputs import KNOWN_SERVER, ServerInputs
from manifests.parse.command_line import API_KEY_FLAG, Flag, flag_value, split_flags
from manifests.parse.kserve_to_vllm import KSERVE_ONLY_FLAGS, VLLM_FLAGS_BY_TASK
from manifests.parse.schema import Container
from manifests.spec import EngineName

_ENGINE_BY_BACKEND: dict[str, EngineName] = {
    "auto": "auto",
    "vllm": "vllm",
    "huggingface": "transformers",
}
# Headrace reads these itself, and does not pass them to the engine.
_HEADRACE_FLAGS = (
    "model-name",
    "served-model-name",
    "model-id",
    "model-revision",
    "backend",
    "model",
    "model-dir",
)
_IGNORED_FLAGS = {
    **dict.fromkeys(("host", "port", "http-port", "uds"), "Headrace chooses where engines listen"),
    "disable-log-requests": "requests are not logged",
}

# Of an unknown server only these are kept, which say what is served. Others would stop an engine.
_MODEL_NAMING_FLAGS = ("model", "model-id", "model-name", "served-model-name", "lora-modules")
_SHELL_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?-([^{}$]*))?\})")
# A variable, or a command's output. `$(NAME)` is among these unless the container sets NAME.
_SHELL_EXPANSION = re.compile(r"\$[{\w]|`|\$\(([^)]*)")
# The fields of a custom container that make sense only with its image.
_IMAGE_FIELDS = {
    "image",
    "command",
    "working_dir",
    "ports",
    "lifecycle",
    "startup_probe",
    "readiness_probe",
    "liveness_probe",
}


@dataclass
class ModelArgs:
    """What the flags of the model's container say."""

    served_name: str | None = None
    hub_uri: str | None = None  # from --model_id and --model_revision
    model: str = ""  # from --model or --model_dir: a folder, or a name on the Hub
    engine: EngineName = "auto"
    engine_args: list[str] = field(default_factory=list)


def read_model_args(
    model: ModelSpec, inputs: ServerInputs, args_path: FieldPath, warnings: list[str]
) -> ModelArgs:
    """Reads the `args` of a model that runs on Headrace's own engine. Raises `BadField`."""
    values: dict[str, str] = {}
    engine_args: list[str] = []
    for flag in split_flags(model.args):
        path = (*args_path, flag.index)
        if not flag.name:
            raise BadField(path, f"{flag.raw_args[0]!r} is not a flag; flags start with --")
        if " " in flag.name:
            fix = flag.raw_args[0].replace(" ", "=", 1)
            raise BadField(path, f"a flag and its value share one item; write {fix}")
        if flag.name == API_KEY_FLAG:
            continue  # the gateway checks API keys, and the engine never sees one
        if flag.name in _HEADRACE_FLAGS:
            values[flag.name] = _read_headrace_flag(flag, inputs, path, warnings)
        elif flag.name in _IGNORED_FLAGS:
            warnings.append(f"--{flag.name} is ignored: {_IGNORED_FLAGS[flag.name]}")
        elif flag.name == "max-length":
            engine_args += ["--max-model-len", *flag.values]
        else:
            _validate_engine_flag(flag, path, warnings)
            engine_args += flag.raw_args

    model_args = ModelArgs(
        served_name=values.get("served-model-name")
        or values.get("model-name")
        or inputs.config_value("served-model-name"),
        model=values.get("model") or values.get("model-dir", ""),
        engine=_ENGINE_BY_BACKEND[values.get("backend", "auto")],
        engine_args=engine_args,
    )
    model_id, revision = values.get("model-id", ""), values.get("model-revision")
    if model_id.startswith("/"):
        model_args.model = model_id
    elif model_id:
        model_args.hub_uri = hub_uri(model_id, revision)
    elif revision is not None:
        warnings.append("--model-revision is ignored without --model_id")
    return model_args


def read_custom_args(flags: list[str], inputs: ServerInputs, args_path: FieldPath) -> ModelArgs:
    """Reads the served name from a custom container's flags, since requests are routed by it.

    The server reads all its other flags itself.
    """
    if name := flag_value(flags, "served-model-name", "model-name"):
        return ModelArgs(served_name=inputs.resolve(name, args_path))
    return ModelArgs(served_name=inputs.config_value("served-model-name"))


def hub_uri(repository: str, revision: str | None) -> str:
    return f"hf://{repository}:{revision}" if revision else f"hf://{repository}"


def is_known_openai_server(server: Container) -> bool:
    """Returns whether a container's image or command shows that it serves OpenAI's API."""
    return bool(KNOWN_SERVER.search(" ".join([server.image or "", *server.command, *server.args])))


def without_custom_server(model: ModelSpec, flags: list[str]) -> ModelSpec:
    """Returns a custom container's model, variables and resources for Headrace's engine."""
    fields = model.model_dump(by_alias=True, exclude_unset=True, exclude=_IMAGE_FIELDS)
    return ModelSpec.model_validate(fields | {"args": flags})


def server_flags(
    server: Container, inputs: ServerInputs, args_path: FieldPath, warnings: list[str]
) -> list[str]:
    """Returns those flags of a custom container that Headrace's own engine could take."""
    words, script = [*server.command, *server.args], ""
    if index := _script_index(words):
        script, script_args = words[index], words[index + 2 :]  # the word after a script is its $0
        words = [*_server_command_in(script), *script_args]
    words = inputs.resolve_structure([word for word in words if word != "--"], args_path)
    # The program and its positional arguments. -m and -u are Python's own flags.
    program = list(takewhile(lambda word: not word.startswith("-") or word in ("-m", "-u"), words))
    is_known_server = is_known_openai_server(server)

    model_follows_serve = program[-2:-1] == ["serve"]
    # vLLM's image has `vllm serve` as its entry point, so its first argument may be the model.
    model_is_first_arg = is_known_server and not server.command and len(program) == 1
    model = [f"--model={program[-1]}"] if model_follows_serve or model_is_first_arg else []
    flags: list[str] = []
    for flag in split_flags([*model, *words[len(program) :]]):
        names_model, items = flag.name in _MODEL_NAMING_FLAGS, list(flag.raw_args)
        if names_model and script:
            items = [_with_shell_variables(item, script, inputs) for item in items]
        if " " in flag.name or any(_needs_shell(item, script, inputs) for item in items):
            if names_model:
                warnings.append(f"--{flag.name} is ignored: only a shell could tell its value")
        elif is_known_server or names_model:
            flags += items
    return flags


def _with_shell_variables(word: str, script: str, inputs: ServerInputs) -> str:
    """Rewrites `$NAME` and `${NAME:-DEFAULT}` for the kubelet, unless the script assigns NAME."""

    def rewrite(match: re.Match[str]) -> str:
        name, default = match[1] or match[2], match[3]
        if f"{name}=" in script:
            return match[0]
        variable = inputs.environment.variables.get(name)
        if (variable and variable.text != "") or inputs.may_set(name):
            return f"$({name})"
        return match[0] if default is None else default

    return _SHELL_VARIABLE.sub(rewrite, word)


def _needs_shell(word: str, script: str, inputs: ServerInputs) -> bool:
    """Returns whether a shell would fill in a part of a word, which cannot be known here."""
    for match in _SHELL_EXPANSION.finditer(word):
        if match[1] is None:
            return True
        is_set = match[1] in inputs.environment.variables or inputs.may_set(match[1])
        if script and not is_set:
            return True
    return False


def _read_headrace_flag(
    flag: Flag, inputs: ServerInputs, path: FieldPath, warnings: list[str]
) -> str:
    value = inputs.resolve(flag.values[0], path) if flag.values else ""
    if not value:
        raise BadField(path, f"--{flag.name} needs a value")
    if flag.name == "backend" and value not in _ENGINE_BY_BACKEND:
        raise BadField(path, f"--backend must be one of {', '.join(_ENGINE_BY_BACKEND)}")
    if len(flag.values) > 1 and flag.name != "served-model-name":
        warnings.append(f"only the first value of --{flag.name} is used")
    return value


def _validate_engine_flag(flag: Flag, path: FieldPath, warnings: list[str]) -> None:
    if flag.name in KSERVE_ONLY_FLAGS:
        warnings.append(f"--{flag.name} is ignored: {KSERVE_ONLY_FLAGS[flag.name]}")
    value = "".join(flag.values)
    if flag.name == "task" and value not in VLLM_FLAGS_BY_TASK:
        fix = f"use one of {', '.join(VLLM_FLAGS_BY_TASK)}, or leave this model on KServe"
        raise BadField(path, f"the task {value!r} has no route in OpenAI's API; {fix}")


def _script_index(words: list[str]) -> int | None:
    """Finds the script in a command such as `sh -c SCRIPT` or `env bash -e -c SCRIPT`."""
    is_shell = False
    for index, word in enumerate(words[:-1]):
        if is_shell and re.fullmatch("-[a-z]*c[a-z]*", word):
            return index + 1
        is_shell = is_shell or word.rpartition("/")[2] in ("sh", "bash", "dash", "ash", "zsh")
    return None


def _server_command_in(script: str) -> list[str]:
    """Returns the words of the last command in a shell script that starts a known server."""
    for line in reversed(script.replace("\\\n", " ").splitlines()):
        if start := re.search(r"vllm\s+serve|vllm\.entrypoints|-m\s+huggingfaceserver", line):
            words = shlex.shlex(line[start.start() :], posix=True, punctuation_chars=";&|<>")
            words.whitespace_split = True
            try:  # The command ends at the first operator, such as `|` or `&&`.
                command = list(takewhile(lambda word: word.strip(";&|<>"), words))
            except ValueError:  # a quoted string that goes on in the next line
                return []
            return [word for word in command if word != "$@"]
    return []
