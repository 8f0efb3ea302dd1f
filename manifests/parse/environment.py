"""Resolves a container's `env` and `envFrom` without a cluster, as the kubelet would.

Secrets and ConfigMaps are looked for among the manifests.
"""

from collections.abc import Mapping, Sequence

from headrace_core.kube.objects import Object, decode_secret, dig, text_entries
from manifests.parse.command_line import expand_variables
from manifests.parse.documents import Document, find_object

# The kind of object that each field of a source refers to.
_ENV_FROM_KINDS = {"secretRef": "Secret", "configMapRef": "ConfigMap"}
_VALUE_FROM_KINDS = {"secretKeyRef": "Secret", "configMapKeyRef": "ConfigMap"}


class UnresolvedReference(Exception):
    """A Secret or a ConfigMap cannot be read. The message names it, and quotes none of its data."""


def container_variables(
    container: Object,
    namespace: str,
    documents: Sequence[Document],
    warnings: list[str],
    pod_fields: Mapping[str, str],
) -> dict[str, str]:
    """Returns a container's environment. `pod_fields` has the values for `fieldRef`, by path.

    A variable that cannot be resolved is left out with a warning, so the shell's value applies.
    """

    def referenced_entries(source: Object, kinds: Mapping[str, str]) -> dict[str, str]:
        for field, kind in kinds.items():
            if field in source:
                return object_entries(documents, kind, namespace, str(dig(source, field, "name")))
        raise UnresolvedReference("only Secrets and ConfigMaps can be read outside a cluster")

    def value_from(source: Object) -> str:
        field_path = str(dig(source, "fieldRef", "fieldPath"))
        if field_path in pod_fields:
            return pod_fields[field_path]
        entries = referenced_entries(source, _VALUE_FROM_KINDS)
        keys = (dig(reference, "key") for reference in source.values())
        key = str(next(filter(None, keys), ""))
        if key not in entries:
            raise UnresolvedReference(f"its source has no key {key}")
        return entries[key]

    values: dict[str, str] = {}
    for source in container.get("envFrom", []):
        try:
            for name, text in referenced_entries(source, _ENV_FROM_KINDS).items():
                values[f"{source.get('prefix', '')}{name}"] = text
        except UnresolvedReference as error:
            warnings.append(f"envFrom is left to this shell: {error}")
    for variable in container.get("env", []):
        name = variable["name"]
        if not variable.get("valueFrom"):
            values[name] = expand_variables(variable.get("value", ""), values)
            continue
        try:
            values[name] = value_from(variable["valueFrom"])
        except UnresolvedReference as error:
            warnings.append(f"{name} is taken from this shell: {error}")
    return values


def object_entries(
    documents: Sequence[Document], kind: str, namespace: str, name: str
) -> dict[str, str]:
    """Returns the entries of a Secret or a ConfigMap as text. Raises `UnresolvedReference`."""
    source = find_object(documents, kind, namespace, name)
    if not source:
        raise UnresolvedReference(f"the {kind} {name} of {namespace} is not among the manifests")
    try:
        if kind == "Secret":
            entries = {key: value.decode() for key, value in decode_secret(source).items()}
        else:
            entries = text_entries(source, "data") | text_entries(source, "stringData")
    except ValueError:  # malformed, or not UTF-8
        raise UnresolvedReference(
            f"the {kind} {name} needs text, and base64 under a Secret's data"
        ) from None
    if any("\0" in key + text or "=" in key for key, text in entries.items()):
        raise UnresolvedReference(f"the {kind} {name} has an entry that cannot be a variable")
    return entries
