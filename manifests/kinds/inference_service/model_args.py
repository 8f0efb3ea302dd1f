"""Separates the `args` that speak to KServe's server from those meant for the engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from headrace_core.errors import BadField, FieldPath
from manifests.kinds.inference_service.key_sources import KEY_FLAG
from manifests.parse.flags import Flag, expand, split_flags
from manifests.parse.vllm_flags import KSERVE_ONLY, TASKS
from manifests.spec import EngineName

_BACKENDS: dict[str, EngineName] = {"auto": "auto", "vllm": "vllm", "huggingface": "transformers"}
_OURS = (
    "model-name",
    "served-model-name",
    "model-id",
    "model-revision",
    "backend",
    "model",
    "model-dir",
)
_IGNORED = {
    **dict.fromkeys(("host", "port", "http-port", "uds"), "Headrace chooses where engines listen"),
    "disable-log-requests": "requests are not logged",
}


@dataclass
class Arguments:
    served_name: str | None = None
    hub_uri: str | None = None
    model: str = ""  # a folder, or a name on the Hub
    engine: EngineName = "auto"
    engine_args: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def read_arguments(args: list[str], variables: Mapping[str, str], at: FieldPath) -> Arguments:
    result = Arguments()
    ours: dict[str, str] = {}
    for flag in split_flags(args):
        path = (*at, flag.index)
        if not flag.name:
            raise BadField(path, f"{flag.written[0]!r} is not a flag; flags start with --")
        if " " in flag.name:
            fix = flag.written[0].replace(" ", "=", 1)
            raise BadField(path, f"a flag and its value share one item; write {fix}")
        if flag.name == KEY_FLAG:
            continue  # the gateway checks keys, and the engine never sees one
        if flag.name in _OURS:
            if not flag.values or not flag.values[0]:
                raise BadField(path, f"--{flag.name} needs a value")
            if flag.name == "backend" and flag.values[0] not in _BACKENDS:
                raise BadField(path, f"--backend must be one of {', '.join(_BACKENDS)}")
            if len(flag.values) > 1:
                result.warnings.append(f"only the first value of --{flag.name} is used")
            ours[flag.name] = expand(flag.values[0], variables)
        elif flag.name in _IGNORED:
            result.warnings.append(f"--{flag.name} is ignored: {_IGNORED[flag.name]}")
        elif flag.name == "max-length":
            result.engine_args += ["--max-model-len", *flag.values]
        else:
            _screen(flag, path, result.warnings)
            result.engine_args += flag.written
    result.served_name = ours.get("served-model-name") or ours.get("model-name")
    result.engine = _BACKENDS[ours.get("backend", "auto")]
    result.model = ours.get("model") or ours.get("model-dir", "")
    if (model_id := ours.get("model-id", "")).startswith("/"):
        result.model = model_id
    elif model_id:
        revision = ours.get("model-revision")
        result.hub_uri = f"hf://{model_id}:{revision}" if revision else f"hf://{model_id}"
    elif "model-revision" in ours:
        result.warnings.append("--model-revision is ignored without --model_id")
    return result


def _screen(flag: Flag, at: FieldPath, warnings: list[str]) -> None:
    if flag.name in KSERVE_ONLY:
        warnings.append(f"--{flag.name} is ignored: {KSERVE_ONLY[flag.name]}")
    if flag.name == "task" and (task := "".join(flag.values)) not in TASKS:
        fix = f"use one of {', '.join(TASKS)}, or leave this model on KServe"
        raise BadField(at, f"the task {task!r} has no route in OpenAI's API; {fix}")
