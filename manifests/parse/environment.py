"""What Kubernetes would put in a container's environment, from objects among the manifests."""

import base64
from collections.abc import Mapping, Sequence

from headrace_core.kube.objects import Object, dig
from manifests.parse.documents import Document, find_object
from manifests.parse.flags import expand

_SOURCES = {"secret": "Secret", "configMap": "ConfigMap"}


class UnresolvedReference(Exception):
    """Its message names an object and never what stands in it."""


def container_variables(
    container: Object,
    namespace: str,
    documents: Sequence[Document],
    warnings: list[str],
    pod_fields: Mapping[str, str],
) -> dict[str, str]:
    """What cannot be found is left to the shell, with a warning."""

    def entries(source: Object, suffix: str) -> dict[str, str]:
        field = next((field for field in _SOURCES if field + suffix in source), None)
        if not field:
            raise UnresolvedReference("only Secrets and ConfigMaps can be read outside a cluster")
        name = str(dig(source, field + suffix, "name"))
        return object_entries(documents, _SOURCES[field], namespace, name)

    values: dict[str, str] = {}
    for source in container.get("envFrom", []):
        try:
            found = entries(source, "Ref")
            values |= {f"{source.get('prefix', '')}{name}": text for name, text in found.items()}
        except UnresolvedReference as error:
            warnings.append(f"envFrom is left to this shell: {error}")
    for variable in container.get("env", []):
        name, source = variable["name"], variable.get("valueFrom")
        if not source:
            values[name] = expand(variable.get("value", ""), values)
        elif (field := str(dig(source, "fieldRef", "fieldPath"))) in pod_fields:
            values[name] = pod_fields[field]
        else:
            key = str(next(filter(None, (dig(ref, "key") for ref in source.values())), ""))
            try:
                if key not in (found := entries(source, "KeyRef")):
                    raise UnresolvedReference(f"its source has no key {key}")
                values[name] = found[key]
            except UnresolvedReference as error:
                warnings.append(f"{name} is taken from this shell: {error}")
    return values


def object_entries(
    documents: Sequence[Document], kind: str, namespace: str, name: str
) -> dict[str, str]:
    if not (holder := find_object(documents, kind, namespace, name)):
        raise UnresolvedReference(f"the {kind} {name} of {namespace} is not among the manifests")
    try:
        entries = {key: _text(value) for key, value in holder.get("data", {}).items()}
        if kind == "Secret":
            entries = {
                key: base64.b64decode("".join(text.split()), validate=True).decode()
                for key, text in entries.items()
            }
        entries |= {key: _text(value) for key, value in holder.get("stringData", {}).items()}
    except (ValueError, AttributeError):
        raise UnresolvedReference(
            f"the {kind} {name} needs text, and base64 under a Secret's data"
        ) from None
    if any("\0" in key + text or "=" in key for key, text in entries.items()):
        raise UnresolvedReference(f"the {kind} {name} has an entry that cannot be a variable")
    return entries


def _text(value: object) -> str:
    if isinstance(value, dict | list):
        raise ValueError
    return str(value).lower() if isinstance(value, bool) else str(value)
