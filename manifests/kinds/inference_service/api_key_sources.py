"""Reads where an InferenceService says that its API keys are.

They may be in `--api-key`, in VLLM_API_KEY, or in a Secret or a file that an annotation names. The
gateway checks them, so none may reach a replica. No message here quotes what may be a key.
"""

import hashlib
import re
from typing import Any, NamedTuple

from pydantic import ValidationError

from headrace_core.errors import BadField, FieldPath
from headrace_core.kube.objects import Object, dig
from manifests.kinds.inference_service.schema import model_field, raw_predictor
from manifests.parse.command_line import Flag, split_flags, without_flags
from manifests.parse.schema import Container, EnvVar
from manifests.parse.validation import API_KEY_MENTION
from manifests.spec import KeySources, ServiceSpec

API_KEYS_SECRET_ANNOTATION = "headrace.dev/api-keys-secret"
API_KEYS_FILE_ANNOTATION = "headrace.dev/api-keys-file"
_OPENSHIFT_AUTH_ANNOTATION = "security.opendatahub.io/enable-auth"
API_KEY_ANNOTATIONS = (
    API_KEYS_SECRET_ANNOTATION,
    API_KEYS_FILE_ANNOTATION,
    _OPENSHIFT_AUTH_ANNOTATION,
)
API_KEY_FLAG = "api-key"
API_KEY_PATTERN = re.compile(r"[!-~]{1,512}")
API_KEY_RULE = "a key is at most 512 ASCII characters, without spaces"
USE_A_SECRET_HINT = (
    f"put the keys in a Secret and name it in the annotation {API_KEYS_SECRET_ANNOTATION}"
)

_API_KEY_VARIABLE = "VLLM_API_KEY"
_ANNOTATIONS_PATH: FieldPath = ("metadata", "annotations")
_SECRET_NAME = re.compile(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?")


class ApiKeyConfig(NamedTuple):
    """What a manifest says about its API keys."""

    sources: KeySources | None  # None if the service is open
    variable_names: frozenset[str]  # the variables that hold keys, and so must not reach a replica


def read_api_keys(
    annotations: dict[str, str], model: Container, model_path: FieldPath, custom: bool = False
) -> ApiKeyConfig:
    """Finds the sources of a service's API keys. Raises `BadField`.

    A mistake is always refused, never ignored, since that would leave the service open.
    """
    if custom or API_KEY_MENTION.search(" ".join(model.command)):
        _refuse_key_in_custom_container(model, model_path)
    digests: list[str] = []
    variable_names: set[str] = set()
    if not custom:
        digests, variable_names = _read_key_flags(model, model_path)
    variable_names.add(_API_KEY_VARIABLE)

    secrets = []
    for index, variable in enumerate(model.env):
        if variable.name not in variable_names:
            continue
        path = (*model_path, "env", index)
        if variable.value_from:
            secrets.append(_secret_key_ref(variable, path))
        else:
            digests.append(_key_digest(variable.value or "", path))

    secret_name, file = (
        annotations.get(API_KEYS_SECRET_ANNOTATION),
        annotations.get(API_KEYS_FILE_ANNOTATION),
    )
    if secret_name is not None:
        if not _SECRET_NAME.fullmatch(secret_name):
            problem = "must be the name of a Secret in the service's own namespace"
            raise BadField((*_ANNOTATIONS_PATH, API_KEYS_SECRET_ANNOTATION), problem)
        secrets.append((secret_name, ""))
    if file == "":
        raise BadField((*_ANNOTATIONS_PATH, API_KEYS_FILE_ANNOTATION), "must be the path of a file")

    if digests or secrets or file:
        sources = KeySources(digests=tuple(digests), secrets=tuple(secrets), file=file or "")
        return ApiKeyConfig(sources, frozenset(variable_names))
    if annotations.get(_OPENSHIFT_AUTH_ANNOTATION, "").lower() == "true":
        problem = f"no API key is set, so the service would be open; {USE_A_SECRET_HINT}"
        raise BadField((*_ANNOTATIONS_PATH, _OPENSHIFT_AUTH_ANNOTATION), problem)
    return ApiKeyConfig(None, frozenset())


def refuse_key_file(service: ServiceSpec) -> None:
    """Raises `BadField` for a file of keys, which in a cluster would be one of the autoscaler's."""
    if service.key_sources and service.key_sources.file:
        problem = f"is for `headrace up` alone; in a cluster, {USE_A_SECRET_HINT}"
        raise BadField((*_ANNOTATIONS_PATH, API_KEYS_FILE_ANNOTATION), problem)


def may_change_api_keys(refused: Object, in_force: KeySources | None) -> bool:
    """Returns whether a refused edit of a manifest may have tried to change its API keys.

    Its owner may then rely on keys that are not being checked.
    """
    if not API_KEY_MENTION.search(repr([_raw_annotations(refused), refused.get("spec")])):
        return False
    if not in_force:
        return True
    try:
        return _read_raw_api_keys(refused).sources != in_force
    except (BadField, ValidationError):
        return True


def without_api_keys(manifest: Object) -> Object:
    """Returns a valid manifest as it would be for an open service, so that it is safe to store."""
    variable_names = _read_raw_api_keys(manifest).variable_names
    if not variable_names:
        return manifest
    predictor = _without_key_annotations(raw_predictor(manifest))
    if field := model_field(manifest):
        model = predictor[field]
        predictor[field] = model | {
            "args": without_flags(model.get("args", []), API_KEY_FLAG),
            "env": [item for item in model.get("env", []) if item["name"] not in variable_names],
        }
    return manifest | {
        "metadata": _without_key_annotations(manifest["metadata"]),
        "spec": manifest["spec"] | {"predictor": predictor},
    }


def _without_key_annotations(part: Object) -> Object:
    annotations = {
        name: value
        for name, value in part.get("annotations", {}).items()
        if name not in API_KEY_ANNOTATIONS
    }
    return part | {"annotations": annotations}


def _read_raw_api_keys(body: Object) -> ApiKeyConfig:
    """Reads only the fields that name API keys, whatever is wrong with a manifest's others."""
    model = raw_predictor(body, model_field(body))
    fields = {name: dig(model, name) or [] for name in ("args", "env")}
    annotations = {name: str(value) for name, value in _raw_annotations(body).items()}
    return read_api_keys(annotations, Container.model_validate(fields), ())


def _raw_annotations(body: Object) -> dict[str, Any]:
    """Returns the object's and the predictor's annotations of a manifest that may be invalid."""
    annotations: dict[str, Any] = {}
    for part in (dig(body, "metadata", "annotations"), raw_predictor(body, "annotations")):
        if isinstance(part, dict):
            annotations |= part
    return annotations


def _read_key_flags(model: Container, model_path: FieldPath) -> tuple[list[str], set[str]]:
    """Returns the digests of the keys in `--api-key`, and the variables that it refers to."""
    digests, variable_names = [], set()
    name_by_reference = {f"$({variable.name})": variable.name for variable in model.env}
    for flag in split_flags(model.args):
        path = (*model_path, "args", flag.index)
        if flag.name != API_KEY_FLAG:
            _refuse_mistyped_key_flag(flag, path)
            continue
        for value in flag.values or ("",):  # a flag without a value is refused as an empty key
            if value in name_by_reference:
                variable_names.add(name_by_reference[value])
            else:
                digests.append(_key_digest(value, path))
    return digests, variable_names


def _refuse_mistyped_key_flag(flag: Flag, path: FieldPath) -> None:
    if flag.name.split()[:1] == [API_KEY_FLAG]:
        raise BadField(path, f"a flag and its value share one item; write --{API_KEY_FLAG}=KEY")
    if re.fullmatch("api-?keys?(-file)?", flag.name, re.IGNORECASE):
        problem = f"is unknown, and would leave the service open; write --{API_KEY_FLAG}"
        raise BadField(path, problem)


def _key_digest(key: str, path: FieldPath) -> str:
    """Validates a key that is written in the manifest, and returns its SHA-256."""
    if not key:
        raise BadField(path, "the key is empty, so the service would be open; give one")
    if "$(" in key:  # taken literally, it would be a key that anybody can guess
        raise BadField(path, "$(NAME) must be the whole value of --api-key, with NAME under env")
    if not API_KEY_PATTERN.fullmatch(key):
        raise BadField(path, API_KEY_RULE)
    return hashlib.sha256(key.encode()).hexdigest()


def _secret_key_ref(variable: EnvVar, path: FieldPath) -> tuple[str, str]:
    """Returns the name of the Secret and of its entry that a variable takes its value from."""
    reference = dig(variable.value_from, "secretKeyRef")
    name, entry = dig(reference, "name"), dig(reference, "key")
    if not (isinstance(name, str) and _SECRET_NAME.fullmatch(name) and entry):
        raise BadField((*path, "valueFrom"), "a key needs a secretKeyRef with a name and a key")
    return name, str(entry)


def _refuse_key_in_custom_container(server: Container, path: FieldPath) -> None:
    problem = (
        "the gateway passes no key on, so this server would refuse every request; "
        f"remove its key, {USE_A_SECRET_HINT}"
    )
    if any(re.search("--api[-_]key", item) for item in [*server.command, *server.args]):
        raise BadField((*path, "args"), problem)
    for index, variable in enumerate(server.env):
        if variable.name == _API_KEY_VARIABLE:
            raise BadField((*path, "env", index), problem)
