"""Reads where an InferenceService says that its API keys are.

They may be in `--api-key`, in VLLM_API_KEY by any way that Kubernetes sets a variable, or in a
Secret or a file that an annotation names. The gateway checks them, so none may reach a replica. No
message here quotes what may be a key.
"""

import hashlib
import re
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import ValidationError

from headrace_core.errors import BadField, FieldPath
from headrace_core.kube.objects import Object, dig
from manifests.kinds.inference_service.schema import MODEL_FIELDS, model_field, raw_predictor
from manifests.kinds.inference_service.server_inputs import ServerInputs, UnknownSetting
from manifests.kinds.inference_service.stray_keys import find_stray_key
from manifests.names import MODEL_CONTAINER, known_pod_fields
from manifests.parse.command_line import (
    API_KEY_FLAG,
    API_KEY_VARIABLE,
    Flag,
    split_flags,
    without_flags,
)
from manifests.parse.environment import ObjectLookup, Value, env_from_sources
from manifests.parse.schema import Container, PodFields
from manifests.parse.validation import API_KEY_MENTION
from manifests.spec import KeySources, ServiceSpec

API_KEYS_SECRET_ANNOTATION = "headrace.dev/api-keys-secret"
API_KEYS_FILE_ANNOTATION = "headrace.dev/api-keys-file"
OPENSHIFT_AUTH_ANNOTATION = "security.opendatahub.io/enable-auth"
API_KEY_ANNOTATIONS = (
    API_KEYS_SECRET_ANNOTATION,
    API_KEYS_FILE_ANNOTATION,
    OPENSHIFT_AUTH_ANNOTATION,
)
API_KEY_PATTERN = re.compile(r"[!-~]{1,512}")
API_KEY_RULE = "a key is at most 512 ASCII characters, without spaces"
USE_A_SECRET_HINT = (
    f"put the keys in a Secret and name it in the annotation {API_KEYS_SECRET_ANNOTATION}"
)

_SERVER_FIELDS = ("image", "command", "args", "workingDir", "env", "envFrom", "volumeMounts")
_ANNOTATIONS_PATH: FieldPath = ("metadata", "annotations")
_SECRET_NAME = re.compile(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?")


class ApiKeyConfig(NamedTuple):
    """What a manifest says about its API keys."""

    sources: KeySources | None  # None if the service is open
    variable_names: frozenset[str]  # the variables that hold keys, and so must not reach a replica


def read_api_keys(
    annotations: dict[str, str], model: ServerInputs | None, model_path: FieldPath
) -> ApiKeyConfig:
    """Finds the sources of a service's API keys. Raises `BadField`.

    `model` is None for a custom container, from which no key is taken. A mistake is always refused,
    never ignored, since that would leave the service open.
    """
    keys = _keys_in_container(model, model_path) if model else []
    digests = [_key_digest(value, path) for value, path in keys if not value.secret_entry]
    secrets = [
        _secret_entry(value.secret_entry, path) for value, path in keys if value.secret_entry
    ]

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
        sources = KeySources(
            digests=tuple(digests),
            secrets=tuple(secrets),
            file=file or "",
            env_from=tuple(dict.fromkeys(value.env_from for value, _ in keys if value.env_from)),
        )
        return ApiKeyConfig(sources, frozenset().union(*(value.variables for value, _ in keys)))
    if annotations.get(OPENSHIFT_AUTH_ANNOTATION, "").lower() == "true":
        if model and (cause := model.environment.unread_source_of(API_KEY_VARIABLE)):
            problem = f"no API key is known, and {cause}; add that"
            raise UnknownSetting((*_ANNOTATIONS_PATH, OPENSHIFT_AUTH_ANNOTATION), problem)
        problem = f"no API key is set, so the service would be open; {USE_A_SECRET_HINT}"
        raise BadField((*_ANNOTATIONS_PATH, OPENSHIFT_AUTH_ANNOTATION), problem)
    return ApiKeyConfig(None, frozenset())


def refuse_key_file(service: ServiceSpec) -> None:
    """Raises `BadField` for a file of keys, which in a cluster would be one of the autoscaler's."""
    if service.key_sources and service.key_sources.file:
        problem = f"is for `headrace up` alone; in a cluster, {USE_A_SECRET_HINT}"
        raise BadField((*_ANNOTATIONS_PATH, API_KEYS_FILE_ANNOTATION), problem)


def keep_protected(service: ServiceSpec, before: KeySources | None) -> ServiceSpec:
    """Closes a service that had its keys by `envFrom`, if that source has gone or lost them.

    So only an edit of its own manifest can open a service.
    """
    if service.key_sources or not before:
        return service
    still_named = tuple(s for s in before.env_from if s in env_from_sources(service.container))
    return (
        replace(service, key_sources=KeySources(env_from=still_named)) if still_named else service
    )


def may_change_api_keys(
    refused: Object,
    in_force: KeySources | None,
    lookup: ObjectLookup,
    runtime: Object | None = None,
) -> bool:
    """Returns whether a refused edit of a manifest may have tried to change its API keys.

    Its owner may then rely on keys that are not being checked.
    """
    texts = [_raw_annotations(refused), refused.get("spec")]
    if not in_force:
        texts.append(dig(runtime, "spec"))  # a runtime is refused for holding a key
    if not API_KEY_MENTION.search(repr(texts)) and not gives_server_a_key(refused, lookup, runtime):
        return False
    if not in_force:
        return True
    annotations = {name: str(value) for name, value in _raw_annotations(refused).items()}
    try:
        model = _raw_inputs(refused, raw_predictor(refused, model_field(refused)), lookup)
        return read_api_keys(annotations, model, ()).sources != in_force
    except (BadField, ValidationError):
        return True


def gives_server_a_key(manifest: Object, lookup: ObjectLookup, runtime: Object | None) -> bool:
    """Returns whether a manifest, which may be invalid, brings its server a key in any way."""
    servers = [raw_predictor(manifest, field) for field in MODEL_FIELDS]
    for pod in (
        raw_predictor(manifest),
        raw_predictor(manifest, "workerSpec"),
        dig(runtime, "spec"),
    ):
        if isinstance(containers := dig(pod, "containers"), list):
            named = [item for item in containers if dig(item, "name") == MODEL_CONTAINER]
            is_sidecars = pod is raw_predictor(manifest) and model_field(manifest)
            servers += named[:1] or ([] if is_sidecars else containers[:1])
    for server in filter(None, servers):
        try:
            if find_stray_key(_raw_inputs(manifest, server, lookup, runtime)):
                return True
        except (BadField, ValidationError):
            if dig(server, "envFrom"):  # its sources cannot be looked into
                return True
    return False


def without_api_keys(manifest: Object, service: ServiceSpec) -> Object:
    """Returns a service's manifest as it would be if it were open, so that it is safe to store."""
    if not service.key_sources:
        return manifest
    variable_names = service.key_variables
    predictor = without_key_annotations(raw_predictor(manifest))
    if field := model_field(manifest):
        model = predictor[field]
        predictor[field] = model | {
            "args": without_flags(model.get("args", []), API_KEY_FLAG),
            "env": [item for item in model.get("env", []) if item["name"] not in variable_names],
        }
    return manifest | {
        "metadata": without_key_annotations(manifest["metadata"]),
        "spec": manifest["spec"] | {"predictor": predictor},
    }


def without_key_annotations(part: Object) -> Object:
    """Returns metadata, or another part with annotations, without those about API keys."""
    annotations = {
        name: value
        for name, value in part.get("annotations", {}).items()
        if name not in API_KEY_ANNOTATIONS
    }
    return part | {"annotations": annotations}


def _raw_inputs(
    manifest: Object, server: Any, lookup: ObjectLookup, runtime: Object | None = None
) -> ServerInputs:
    """Reads only the fields that can bring a key, whatever is wrong with a manifest's others."""
    fields = {name: value for name in _SERVER_FIELDS if (value := dig(server, name))}
    volumes = [raw_predictor(manifest, "volumes"), dig(runtime, "spec", "volumes")]
    pod = PodFields.model_validate(
        {"volumes": [item for part in volumes if isinstance(part, list) for item in part]}
    )
    name, namespace = (dig(manifest, "metadata", field) for field in ("name", "namespace"))
    pod_fields = known_pod_fields(str(name), str(namespace or "default"), {})
    container = Container.model_validate(fields).to_object()
    return ServerInputs(container, pod.to_object(), pod_fields, lookup)


def _raw_annotations(body: Object) -> dict[str, Any]:
    """Returns the object's and the predictor's annotations of a manifest that may be invalid."""
    annotations: dict[str, Any] = {}
    for part in (dig(body, "metadata", "annotations"), raw_predictor(body, "annotations")):
        if isinstance(part, dict):
            annotations |= part
    return annotations


def _keys_in_container(model: ServerInputs, model_path: FieldPath) -> list[tuple[Value, FieldPath]]:
    """Returns the values of `--api-key` and of VLLM_API_KEY, each with its place."""
    environment, keys = model.environment, []
    for flag in split_flags(model.container.get("args", [])):
        path: FieldPath = (*model_path, "args", flag.index)
        if flag.name != API_KEY_FLAG:
            _refuse_mistyped_key_flag(flag, path)
            continue
        # A flag without a value is refused as an empty key.
        for value in map(environment.expand, flag.values or ("",)):
            if (value.text or "").startswith("--"):  # as a key, anybody could guess it
                raise BadField(path, "is followed by a variable that holds a flag; move that")
            keys.append((value, path))
    if API_KEY_VARIABLE in environment.variables:
        path = (*model_path, "envFrom")
        for index, variable in enumerate(model.container.get("env", [])):
            if variable["name"] == API_KEY_VARIABLE:
                path = (*model_path, "env", index)
        keys.append((environment.expand(f"$({API_KEY_VARIABLE})"), path))
    return keys


def _refuse_mistyped_key_flag(flag: Flag, path: FieldPath) -> None:
    if flag.name.split()[:1] == [API_KEY_FLAG]:
        raise BadField(path, f"a flag and its value share one item; write --{API_KEY_FLAG}=KEY")
    if re.fullmatch("ap|api-?|api-?keys?(-file)?", flag.name, re.IGNORECASE):
        problem = f"is unknown, and would leave the service open; write --{API_KEY_FLAG}"
        raise BadField(path, problem)


def _key_digest(value: Value, path: FieldPath) -> str:
    """Validates a key that is not one whole entry of a Secret, and returns its SHA-256."""
    if value.problem:  # taken as it is written, it would be a key that anybody can guess
        problem = (
            f"the key cannot be resolved: {value.problem}; "
            "give it a value or a secretKeyRef, and for $(NAME) put NAME under env"
        )
        raise UnknownSetting(path, problem)
    key = (value.text or "").strip("\r\n")  # a ConfigMap's entry often ends in a line break
    if not key:
        raise BadField(path, "the key is empty, so the service would be open; give one")
    if not API_KEY_PATTERN.fullmatch(key):
        raise BadField(path, API_KEY_RULE)
    return hashlib.sha256(key.encode()).hexdigest()


def _secret_entry(reference: tuple[str, str], path: FieldPath) -> tuple[str, str]:
    """Validates the names of a Secret and of the entry in it that holds keys."""
    name, entry = reference
    if not (_SECRET_NAME.fullmatch(name) and entry):
        raise BadField(path, "a key needs a secretKeyRef with a name and a key")
    return reference
