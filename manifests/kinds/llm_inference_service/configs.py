"""Merges an LLMInferenceService over the configs that its `baseRefs` name, as KServe does."""

import re
from collections.abc import Sequence
from typing import Any

from headrace_core.errors import BadField, FieldPath
from headrace_core.kube.objects import Object, dig
from manifests.kinds.bases import BadBaseField, BaseName
from manifests.kinds.inference_service.api_key_sources import OPENSHIFT_AUTH_ANNOTATION
from manifests.kinds.inference_service.server_inputs import UnknownSetting
from manifests.kinds.llm_inference_service.schema import (
    CONFIG_KIND,
    LlmInferenceService,
    LlmInferenceServiceConfig,
)
from manifests.names import KSERVE_NAMESPACE, SYSTEM_NAMESPACE
from manifests.parse.merge import MERGE_KEYS, strategic_merge
from manifests.parse.validation import validate_as

_MAX_CONFIGS = 32
_PRESET = re.compile(r"(.*-)?kserve-config-llm-(template|scheduler|router-route|tokenizer)")


class ConfigNotFound(UnknownSetting):
    """A config that `baseRefs` names is in none of the places where it is looked for."""


def config_names(body: Object) -> list[list[BaseName]]:
    """Returns the places of each config that a manifest names. The manifest may be invalid."""
    refs, namespace = dig(body, "spec", "baseRefs"), dig(body, "metadata", "namespace")
    names = [str(dig(ref, "name")) for ref in refs[:_MAX_CONFIGS]] if isinstance(refs, list) else []
    return [
        [BaseName(CONFIG_KIND, place, name) for place in _namespaces(str(namespace or "default"))]
        for name in names
        if not _PRESET.fullmatch(name)
    ]


def merge_configs(
    manifest: LlmInferenceService, configs: Sequence[Object], warnings: list[str]
) -> Object:
    """Returns the spec that results from the configs, in their order, and then the service."""
    refs = manifest.spec.base_refs
    if len(refs) > _MAX_CONFIGS:
        raise BadField(
            ("spec", "baseRefs"), f"has more than the limit of {_MAX_CONFIGS}; join some"
        )
    by_name = {config["metadata"]["name"]: config for config in configs}
    merged: Object = {}
    for index, ref in enumerate(refs):
        if _PRESET.fullmatch(ref.name):
            warnings.append(
                f"the preset {ref.name} is ignored: Headrace has its own pod and router"
            )
        elif ref.name in by_name:
            merged = strategic_merge(merged, _config_spec(by_name[ref.name]))
        else:
            places = ", ".join(_namespaces(manifest.metadata.namespace or "default"))
            problem = f"there is no {CONFIG_KIND} {ref.name} in {places}; add it, or give its file"
            raise ConfigNotFound(("spec", "baseRefs", index, "name"), problem)
    inherited_name = dig(merged, "model", "name")
    merged = strategic_merge(merged, manifest.spec.to_object())
    merged.pop("baseRefs", None)
    name = inherited_name or manifest.spec.model.name or manifest.metadata.name
    if manifest.spec.model.name not in ("", name):
        warnings.append(f"model.name is {name}: a config's wins, as it does in KServe")
    return strategic_merge(merged, {"model": {"name": name}})


def validate_config(body: Object) -> LlmInferenceServiceConfig:
    """Checks all of a config that depends on no service. Raises `BadField`."""
    config = validate_as(LlmInferenceServiceConfig, without_nulls(body))
    if config.spec.base_refs:
        problem = "a config cannot have any; list them in the service's baseRefs"
        raise BadField(("spec", "baseRefs"), problem)
    metadata = config.metadata
    for section, entries in (("annotations", metadata.annotations), ("labels", metadata.labels)):
        for name, value in entries.items():
            asks_for_auth = name == OPENSHIFT_AUTH_ANNOTATION and value.lower() == "true"
            if asks_for_auth or name.startswith("headrace.dev/"):
                problem = "does not pass from a config to its services; put it on each of them"
                raise BadField(("metadata", section, name), problem)
    return config


def at_origin(error: BadField, spec: Object, body: Object, configs: Sequence[Object]) -> BadField:
    """Moves an error in the merged `spec` to where the field was written."""
    strongest_first = [body, *reversed(configs)]
    paths = [_path_in(source, {"spec": spec}, error.path) for source in strongest_first]
    path = max(paths, key=len)
    source = strongest_first[paths.index(path)]
    path = (*path, *error.path[len(path) :])
    if source is body or error.path[:1] != ("spec",):
        return type(error)(path, error.problem)
    if isinstance(error, UnknownSetting):  # a caller may yet look the value up
        return UnknownSetting(("spec", "baseRefs"), str(BadBaseField(source, path, error.problem)))
    return BadBaseField(source, path, error.problem)


def without_nulls(value: Any) -> Any:
    """Drops the fields that are null, which an API server keeps where it has no schema."""
    if isinstance(value, dict):
        return {name: without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def _namespaces(own: str) -> list[str]:
    return list(dict.fromkeys((own, KSERVE_NAMESPACE, SYSTEM_NAMESPACE)))


def _config_spec(config: Object) -> Object:
    try:
        return validate_config(config).spec.to_object()
    except BadField as error:
        raise BadBaseField(config, error.path, error.problem) from None


def _path_in(source: Any, merged: Any, path: FieldPath) -> FieldPath:
    """Returns as much of a path in `merged` as `source` has, with its own indexes in lists."""
    found: FieldPath = ()
    for step in path:
        own_step = step
        if isinstance(step, int):
            if not isinstance(source, list) or not isinstance(merged, list) or step >= len(merged):
                break
            key = MERGE_KEYS.get(str(found[-1]))
            identities = [dig(item, key) for item in source] if key else []
            if key and dig(merged[step], key) in identities:
                own_step = identities.index(dig(merged[step], key))
            elif key or step >= len(source):
                break
        elif dig(source, step) is None or dig(merged, step) is None:
            break
        source, merged, found = source[own_step], merged[step], (*found, own_step)
    return found
