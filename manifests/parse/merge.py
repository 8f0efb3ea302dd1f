"""Merges parts of pod specs. No function here changes its arguments."""

from collections.abc import Iterable, Mapping

from headrace_core.kube.objects import Object, dig

# The lists that are merged item by item, each with the field that identifies an item.
MERGE_KEYS = {
    **dict.fromkeys(("env", "volumes", "imagePullSecrets", "containers", "initContainers"), "name"),
    "volumeMounts": "mountPath",
    "ports": "containerPort",
}


def merge(base: Object, patch: Object) -> Object:
    """Applies `patch` to `base`, much like Kubernetes' strategic merge.

    Unlike there, an item of a list replaces the item with the same key entirely. An empty value in
    the patch overrides nothing.
    """
    merged = dict(base)
    for name, value in patch.items():
        base_value = base.get(name)
        if isinstance(base_value, dict) and isinstance(value, dict):
            merged[name] = merge(base_value, value)
        elif name in MERGE_KEYS and isinstance(base_value, list) and isinstance(value, list):
            merged[name] = deduplicate([*base_value, *value], MERGE_KEYS[name])
        elif value not in (None, "", []) or base_value is None:
            merged[name] = value
    return merged


def strategic_merge(base: Object, patch: Object) -> Object:
    """Is `merge`, except that two containers of one name are merged field by field."""
    merged = merge(base, patch)
    for name, value in patch.items():
        base_value = base.get(name)
        if isinstance(base_value, dict) and isinstance(value, dict):
            merged[name] = strategic_merge(base_value, value)
        elif name in ("containers", "initContainers") and isinstance(base_value, list):
            earlier = {
                str(dig(item, "name")): item for item in base_value if isinstance(item, dict)
            }
            if isinstance(merged[name], list):
                merged[name] = [
                    merge(earlier.get(str(item.get("name")), {}), item)
                    for item in merged[name]
                    if isinstance(item, dict)
                ]
    return merged


def deduplicate(items: Iterable[Object], key: str = "name") -> list[Object]:
    """Keeps the last item of each key, since server-side apply refuses a list that repeats one."""
    return list({str(dig(item, key)): item for item in items}.values())


def env_items(values: Mapping[str, object]) -> list[Object]:
    """Turns a mapping into the items of a container's `env`."""
    return [{"name": name, "value": str(value)} for name, value in values.items()]


def with_default_env(container: Object, defaults: Iterable[Object]) -> Object:
    """Adds to a container's `env` those of `defaults` that it does not set itself.

    Its own variables come last, so that they may refer to the defaults with `$(NAME)`.
    """
    env = container.get("env", [])
    names = {variable["name"] for variable in env}
    added = [variable for variable in defaults if variable["name"] not in names]
    return container | {"env": [*added, *env]}


def with_main_container(spec: Object, container: Object) -> Object:
    """Replaces the main container of a pod spec, which is its first."""
    return spec | {"containers": [container, *spec["containers"][1:]]}
