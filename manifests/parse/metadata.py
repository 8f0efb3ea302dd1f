"""Validates an object's name and namespace, and the annotations that Headrace defines."""

import re
from collections.abc import Collection
from typing import get_args

from headrace_core.errors import BadField, FieldPath, closest
from manifests.parse.schema import Metadata
from manifests.spec import EngineName

ENGINE_ANNOTATION = "headrace.dev/engine"
ROUTING_ANNOTATION = "headrace.dev/routing"
CACHE_PER_KEY_ANNOTATION = "headrace.dev/cache-per-key"
FORECAST_ANNOTATION = "headrace.dev/forecast"
NETWORK_TIER_ANNOTATION = "headrace.dev/network-tier"
NODE_WAIT_ANNOTATION = "headrace.dev/node-wait-seconds"
PREFETCH_ANNOTATION = "headrace.dev/prefetch-nodes"
RESERVED_SLOTS_ANNOTATION = "headrace.dev/high-priority-slots"

_ANNOTATION_CHOICES = {
    ENGINE_ANNOTATION: get_args(EngineName),
    ROUTING_ANNOTATION: ("prefix", "least-loaded"),
    CACHE_PER_KEY_ANNOTATION: ("true", "false"),
    FORECAST_ANNOTATION: ("true", "false"),
    NETWORK_TIER_ANNOTATION: ("standard", "best"),
}


def validate_names(metadata: Metadata) -> None:
    """Raises `BadField` for a name or a namespace that the object's children could not have."""
    name, namespace = metadata.name, metadata.namespace
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,251}[a-z0-9])?", name):
        raise BadField(
            ("metadata", "name"),
            f"{name!r} must be lower-case letters, digits and dashes, starting with a letter; "
            f"try {to_valid_name(name)}",
        )
    if namespace and not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", namespace):
        raise BadField(
            ("metadata", "namespace"),
            f"{namespace!r} must be at most 63 lower-case letters, digits and dashes",
        )


def to_valid_name(text: str) -> str:
    """Makes a valid object name from any text, such as `llama-3-1` from `Llama_3.1`."""
    name = re.sub(r"[^a-z0-9]+", "-", text.lower()).lstrip("-0123456789")[:63].rstrip("-")
    return name or "my-model"


def validate_headrace_annotation(
    name: str, value: str, allowed: Collection[str], path: FieldPath
) -> None:
    """Raises `BadField` for a `headrace.dev/` annotation that is not allowed or has a wrong value.

    The annotations of other tools pass.
    """
    if name.startswith("headrace.dev/") and name not in allowed:
        if suggestion := closest(name, allowed):
            raise BadField(path, f"unknown annotation; did you mean {suggestion}?")
        raise BadField(path, "unknown")
    if name == NODE_WAIT_ANNOTATION and not re.fullmatch("[0-9]{1,9}", value):
        raise BadField(path, f"must be a whole number of seconds, not {value!r}")
    if name == RESERVED_SLOTS_ANNOTATION and not re.fullmatch("[0-9]{1,6}", value):
        raise BadField(path, f"must be a whole number of requests for each replica, not {value!r}")
    if name == PREFETCH_ANNOTATION and not re.fullmatch("[0-9]{1,2}|100", value):
        raise BadField(path, f"must be a number of nodes from 0 to 100, not {value!r}")
    choices = _ANNOTATION_CHOICES.get(name)
    if choices and value not in choices:
        raise BadField(path, f"must be one of {', '.join(choices)}, not {value!r}")
