"""Lays one part of a pod over another."""

from collections.abc import Iterable, Mapping

from headrace_core.kube.objects import Object, dig

_KEYS = {
    **dict.fromkeys(("env", "volumes", "imagePullSecrets", "containers", "initContainers"), "name"),
    "volumeMounts": "mountPath",
    "ports": "containerPort",
}


def merge(under: Object, over: Object) -> Object:
    """Kubernetes' strategic merge, but an item of a list replaces its namesake whole."""
    merged = dict(under)
    for name, value in over.items():
        before = under.get(name)
        if isinstance(before, dict) and isinstance(value, dict):
            merged[name] = merge(before, value)
        elif name in _KEYS and isinstance(before, list) and isinstance(value, list):
            merged[name] = last_wins([*before, *value], _KEYS[name])
        elif value not in (None, "", []) or before is None:
            merged[name] = value
    return merged


def last_wins(items: Iterable[Object], key: str = "name") -> list[Object]:
    """Server-side apply refuses a list with two entries of one key."""
    return list({str(dig(item, key)): item for item in items}.values())


def variables(values: Mapping[str, object]) -> list[Object]:
    return [{"name": name, "value": str(value)} for name, value in values.items()]


def with_variables(container: Object, defaults: Iterable[Object]) -> Object:
    """The container's own values win, and come last so that they may refer to the others."""
    own = container.get("env", [])
    taken = {variable["name"] for variable in own}
    return container | {"env": [*(v for v in defaults if v["name"] not in taken), *own]}


def with_main(spec: Object, container: Object) -> Object:
    """A pod's main container is its first."""
    return spec | {"containers": [container, *spec["containers"][1:]]}
