"""Where a manifest says that its API keys are. No message here repeats what may be a key."""

import hashlib
import re
from typing import Any, NamedTuple

from pydantic import ValidationError

from headrace_core.errors import BadField, FieldPath
from headrace_core.kube.objects import Object, dig
from manifests.kinds.inference_service.schema import Container, EnvVar
from manifests.parse.flags import split_flags
from manifests.spec import KeySources, ServiceSpec

SECRET_ANNOTATION = "headrace.dev/api-keys-secret"
FILE_ANNOTATION = "headrace.dev/api-keys-file"
_AUTH_ANNOTATION = "security.opendatahub.io/enable-auth"
KEY_ANNOTATIONS = (SECRET_ANNOTATION, FILE_ANNOTATION, _AUTH_ANNOTATION)
KEY_FLAG = "api-key"
KEY_SHAPE = re.compile(r"[!-~]{1,512}")
KEY_RULE = "a key is at most 512 ASCII characters, without spaces"
# It also finds what is misspelt or misplaced, as in a manifest that is refused.
KEY_MENTION = re.compile(
    r"--api[-_]key|VLLM_API_KEY|headrace\.dev/api.?key|enable-auth\W+true", re.IGNORECASE
)

_VARIABLE = "VLLM_API_KEY"
_ANNOTATIONS: FieldPath = ("metadata", "annotations")
_SECRET_NAME = re.compile(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?")
USE_A_SECRET = f"put the keys in a Secret and name it in the annotation {SECRET_ANNOTATION}"


class Keyed(NamedTuple):
    sources: KeySources | None
    variables: frozenset[str]  # those that hold keys, and so must not reach a replica


def read_key_sources(
    annotations: dict[str, str], model: Container, at: FieldPath, custom: bool = False
) -> Keyed:
    if custom or KEY_MENTION.search(" ".join(model.command)):
        _refuse_keys_of_its_own(model, at)
    written, variables = ([], set[str]()) if custom else _from_flags(model, at)
    variables.add(_VARIABLE)
    entries = []
    for index, variable in enumerate(model.env):
        if variable.name in variables and variable.value_from:
            entries.append(_secret_entry(variable, (*at, "env", index)))
        elif variable.name in variables:
            written.append(_digest(variable.value or "", (*at, "env", index)))
    secret, file = (annotations.get(name) for name in (SECRET_ANNOTATION, FILE_ANNOTATION))
    if secret is not None and not _SECRET_NAME.fullmatch(secret):
        problem = "must be the name of a Secret in the service's own namespace"
        raise BadField((*_ANNOTATIONS, SECRET_ANNOTATION), problem)
    if file == "":
        raise BadField((*_ANNOTATIONS, FILE_ANNOTATION), "must be the path of a file")
    if secret:
        entries.append((secret, ""))
    if written or entries or file:
        return Keyed(KeySources(tuple(written), tuple(entries), file or ""), frozenset(variables))
    if annotations.get(_AUTH_ANNOTATION, "").lower() == "true":
        problem = f"no API key is set, so the service would be open; {USE_A_SECRET}"
        raise BadField((*_ANNOTATIONS, _AUTH_ANNOTATION), problem)
    return Keyed(None, frozenset())


def refuse_key_file(service: ServiceSpec) -> None:
    """In a cluster the path would be one of the autoscaler's own files."""
    if service.key_sources and service.key_sources.file:
        problem = f"is for `headrace up` alone; in a cluster, {USE_A_SECRET}"
        raise BadField((*_ANNOTATIONS, FILE_ANNOTATION), problem)


def asks_for_other_keys(refused: Object, in_force: KeySources | None) -> bool:
    """Whether the owner of a refused edit may now rely on keys that are not being checked."""
    if not KEY_MENTION.search(repr([_annotations(refused), refused.get("spec")])):
        return False
    try:
        return not in_force or _read_loosely(refused).sources != in_force
    except (BadField, ValidationError):
        return True


def without_keys(accepted: Object) -> Object:
    """The manifest as it would be for an open service."""
    variables, predictor = _read_loosely(accepted).variables, accepted["spec"]["predictor"]
    if not variables:
        return accepted

    def stripped(part: Object) -> Object:
        annotations = part.get("annotations", {}).items()
        return part | {"annotations": {k: v for k, v in annotations if k not in KEY_ANNOTATIONS}}

    predictor = stripped(predictor)
    if name := model_field(accepted):
        model = predictor[name]
        predictor[name] = model | {
            "args": without_key_flags(model.get("args", [])),
            "env": [v for v in model.get("env", []) if v["name"] not in variables],
        }
    spec = accepted["spec"] | {"predictor": predictor}
    return accepted | {"metadata": stripped(accepted["metadata"]), "spec": spec}


def without_key_flags(args: list[str]) -> list[str]:
    return [item for flag in split_flags(args) if flag.name != KEY_FLAG for item in flag.written]


def _read_loosely(body: Object) -> Keyed:
    """From the fields that name keys alone, whatever is wrong with the others."""
    model = dig(body, "spec", "predictor", model_field(body))
    fields = {name: dig(model, name) or [] for name in ("args", "env")}
    annotations = {name: str(value) for name, value in _annotations(body).items()}
    return read_key_sources(annotations, Container.model_validate(fields), ())


def model_field(body: Object) -> str:
    names = ("model", "huggingface", "pytorch")
    return next((name for name in names if dig(body, "spec", "predictor", name)), "")


def _annotations(body: Object) -> dict[str, Any]:
    found = dig(body, *map(str, _ANNOTATIONS)), dig(body, "spec", "predictor", "annotations")
    return {k: v for part in found if isinstance(part, dict) for k, v in part.items()}


def _from_flags(model: Container, at: FieldPath) -> tuple[list[str], set[str]]:
    """The digests of the keys that stand in `args`, and the variables that they refer to."""
    digests, variables = [], set()
    for flag in split_flags(model.args):
        path = (*at, "args", flag.index)
        if flag.name != KEY_FLAG and flag.name.split()[:1] == [KEY_FLAG]:
            raise BadField(path, f"a flag and its value share one item; write --{KEY_FLAG}=KEY")
        if flag.name != KEY_FLAG and re.fullmatch("api-?keys?(-file)?", flag.name, re.IGNORECASE):
            raise BadField(
                path, f"is unknown, and would leave the service open; write --{KEY_FLAG}"
            )
        for value in (flag.values or ("",)) if flag.name == KEY_FLAG else ():
            if name := next((v.name for v in model.env if value == f"$({v.name})"), None):
                variables.add(name)
            else:
                digests.append(_digest(value, path))
    return digests, variables


def _digest(key: str, at: FieldPath) -> str:
    if not key:
        raise BadField(at, "the key is empty, so the service would be open; give one")
    if "$(" in key:  # taken as it stands, it would be a key that anybody can guess
        raise BadField(at, "$(NAME) must be the whole value of --api-key, with NAME under env")
    if not KEY_SHAPE.fullmatch(key):
        raise BadField(at, KEY_RULE)
    return hashlib.sha256(key.encode()).hexdigest()


def _secret_entry(variable: EnvVar, at: FieldPath) -> tuple[str, str]:
    name, entry = (dig(variable.value_from, "secretKeyRef", field) for field in ("name", "key"))
    if not (isinstance(name, str) and _SECRET_NAME.fullmatch(name) and entry):
        raise BadField((*at, "valueFrom"), "a key needs a secretKeyRef with a name and a key")
    return name, str(entry)


def _refuse_keys_of_its_own(server: Container, at: FieldPath) -> None:
    problem = (
        "the gateway passes no key on, so this server would refuse every request; "
        f"remove its key, {USE_A_SECRET}"
    )
    if any(re.search("--api[-_]key", item) for item in [*server.command, *server.args]):
        raise BadField((*at, "args"), problem)
    for index, variable in enumerate(server.env):
        if variable.name == _VARIABLE:
            raise BadField((*at, "env", index), problem)
