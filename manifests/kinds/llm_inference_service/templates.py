"""Fills in the plain fields of Go's templates, which KServe expands in a merged spec."""

import re
from typing import Any

from headrace_core.errors import BadField, FieldPath
from headrace_core.kube.objects import Object
from manifests.names import DEFAULT_GATEWAY, KSERVE_NAMESPACE, MODEL_HEADER, kserve_child_name
from manifests.parse.documents import MAX_FILE_BYTES
from manifests.parse.schema import Metadata

_MAX_ACTION_CHARACTERS = 300
_ARGUMENT = re.compile(r'`[^`]*`|"[^"]*"|\S+')
_GLOBAL_CONFIG = {
    "SystemNamespace": KSERVE_NAMESPACE,
    "IngressGatewayName": DEFAULT_GATEWAY,
    "IngressGatewayNamespace": KSERVE_NAMESPACE,
    "ModelBasedRoutingHeaderName": MODEL_HEADER,
    "EnableTLS": False,
}
# No pod is made from these, so what they hold need not be filled in.
_UNUSED_PATHS = (
    ("spec", "router", "scheduler"),
    ("spec", "router", "route", "http", "spec", "rules"),
    ("spec", "prefill"),
    ("spec", "scaling"),
    ("spec", "workload"),
)


def fill_templates(spec: Object, metadata: Metadata) -> Object:
    """Returns `spec` with each `{{ }}` replaced. Raises `BadField` for one that is not plain."""
    object_meta = {
        "name": metadata.name,
        "namespace": metadata.namespace or "default",
        "labels": metadata.labels,
        "annotations": metadata.annotations,
    }
    root = {"ObjectMeta": object_meta, "Spec": spec, "GlobalConfig": _GLOBAL_CONFIG, **object_meta}
    characters_left = MAX_FILE_BYTES

    def fill_text(text: str, path: FieldPath) -> str:
        nonlocal characters_left
        first, *rest = text.split("{{")
        parts = [first]
        for piece in rest:
            action, closer, tail = piece.partition("}}")
            value = None
            if closer and len(action) <= _MAX_ACTION_CHARACTERS:
                value = _evaluate(action.removeprefix("- ").removesuffix(" -"), root)
            if value is None:
                problem = (
                    f"{{{{{action[:80]}{closer} cannot be filled in; only fields that are set, "
                    "ChildName, index and or are known, so write its value"
                )
                raise BadField(path, problem)
            characters_left -= len(value)
            if characters_left < 0:
                raise BadField(path, "the templates expand to more than the limit of 1 MiB")
            if action.startswith("- "):
                parts[-1] = parts[-1].rstrip()
            parts += [value, tail.lstrip() if action.endswith(" -") else tail]
        return "".join(parts)

    def filled(value: Any, path: FieldPath) -> Any:
        if path in _UNUSED_PATHS:
            return value
        if isinstance(value, dict):
            return {key: filled(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list):
            return [filled(item, (*path, index)) for index, item in enumerate(value)]
        return fill_text(value, path) if isinstance(value, str) else value

    result: Object = filled(spec, ("spec",))
    return result


def _evaluate(action: str, root: Object) -> str | None:
    """Returns the text of one action, or None if it is not known."""
    words = _ARGUMENT.findall(action)
    value: Any = None
    match words[:1], [_argument(word, root) for word in words[1:]]:
        case [word], []:
            value = _argument(word, root)
        case ["ChildName"], [str(parent), str(suffix)]:
            value = kserve_child_name(parent, suffix)
        case ["index"], [dict(entries), str(key)]:
            value = entries.get(key)
        case ["or"], [*choices, default]:
            value = next(filter(None, choices), default)
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, str | int) else None


def _argument(word: str, root: Object) -> Any:
    """Returns a literal, or a field by Go's name for it, which differs from YAML's only in case."""
    if word[0] in '`"':
        return word[1:-1]
    if not word.startswith("."):
        return word if word.isdigit() else None
    value: Any = root
    for step in word[1:].lower().split("."):
        fields = value.items() if isinstance(value, dict) else ()
        value = next((item for name, item in fields if name.lower() == step), None)
    return value
