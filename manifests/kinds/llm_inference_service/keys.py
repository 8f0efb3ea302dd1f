"""Finds the API keys in a manifest that is refused, and removes them from one to be stored."""

import shlex
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

from headrace_core.kube.objects import Object, dig
from manifests.kinds.inference_service.api_key_sources import without_key_annotations
from manifests.kinds.llm_inference_service.schema import MAIN_CONTAINER
from manifests.kinds.llm_inference_service.server import ARGS_VARIABLE
from manifests.parse.command_line import API_KEY_FLAG, without_flags
from manifests.parse.merge import strategic_merge


def as_raw_predictor(body: Object, configs: Sequence[Object]) -> Object:
    """Returns an InferenceService that has the keys of a manifest, which may be invalid."""
    spec: Object = {}
    for source in (*configs, body):
        spec = strategic_merge(spec, _mapping(source.get("spec")))
    template = _mapping(spec.get("template"))
    named = (
        item for item in _items(template.get("containers")) if dig(item, "name") == MAIN_CONTAINER
    )
    main = _mapping(next(named, None))
    texts = [dig(v, "value") for v in _items(main.get("env")) if dig(v, "name") == ARGS_VARIABLE]
    args = []
    for text in filter(None, [*texts, *_items(main.get("args"))]):
        with suppress(ValueError):  # a key in it is still seen, under `original`
            args += shlex.split(str(text))
    predictor = {
        "model": main | {"args": args},
        "volumes": template.get("volumes"),
        "annotations": spec.get("annotations"),
    }
    original = [body.get("spec"), *(config.get("spec") for config in configs)]
    original += [dig(config, "metadata", "annotations") for config in configs]
    return {
        "metadata": body.get("metadata"),
        "spec": {"predictor": predictor, "original": original},
    }


def without_api_keys(manifest: Object, key_variables: Collection[str]) -> Object:
    """Returns a merged manifest, whose `args` are plain, as it would be if it were open."""
    spec = without_key_annotations(manifest["spec"])
    containers = [
        container
        | {
            "args": without_flags(container.get("args", []), API_KEY_FLAG),
            "env": [item for item in container.get("env", []) if item["name"] not in key_variables],
        }
        if container["name"] == MAIN_CONTAINER
        else container
        for container in spec["template"]["containers"]
    ]
    spec["template"] = spec["template"] | {"containers": containers}
    return manifest | {"metadata": without_key_annotations(manifest["metadata"]), "spec": spec}


def _mapping(value: Any) -> Object:
    return value if isinstance(value, dict) else {}


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
