"""Resolves a container's `env` and `envFrom`, and references to them, as the kubelet would.

Every value says where it came from, or why it cannot be known.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from headrace_core.errors import BadField
from headrace_core.kube.objects import Object, decode_secret, dig, text_entries
from manifests.parse.command_line import replace_references
from manifests.parse.documents import Document, find_object

# Finds a Secret, a ConfigMap or a device claim, by kind and name, in the container's namespace. It
# returns None for one that does not exist, and raises `UnresolvedReference` if it cannot tell.
ObjectLookup = Callable[[str, str], Object | None]

# The kind of object that each field of a source refers to.
_ENV_FROM_KINDS = {"secretRef": "Secret", "configMapRef": "ConfigMap"}
_VALUE_FROM_KINDS = {"secretKeyRef": "Secret", "configMapKeyRef": "ConfigMap"}
# Variables may refer to each other, so a few lines could otherwise expand to gigabytes.
_MAX_EXPANDED_CHARACTERS = 8 << 20
_CHARACTERS_PER_NAME = 50  # about what it costs to keep one


class UnresolvedReference(Exception):
    """A Secret or a ConfigMap cannot be read. The message names it, and quotes none of its data."""


class _Absent(UnresolvedReference):
    """An object or an entry is known not to exist, which `optional: true` allows."""


@dataclass(frozen=True)
class Value:
    """The value of a variable, or of text that refers to variables."""

    # An unresolved reference stays as it is written. None is a variable whose source is unread.
    text: str | None = field(repr=False)
    problem: str = ""  # why the text is not the whole value
    variables: frozenset[str] = frozenset()  # all that it is made from, directly or not
    secret_entry: tuple[str, str] | None = None  # a Secret and its entry, if that is all of it
    is_secret: bool = False  # some of it is from a Secret
    env_from: str = ""  # the source, such as `the Secret a`, if `envFrom` set some of it


class Environment:
    """Holds a container's variables. `pod_fields` has the values for `fieldRef`, by path.

    `env` wins over `envFrom`, and within each the last item wins. A value can refer only to the
    variables before it. Raises `BadField` if they expand past the limit.
    """

    def __init__(
        self, container: Object, lookup: ObjectLookup, pod_fields: Mapping[str, str]
    ) -> None:
        self.variables: dict[str, Value] = {}
        self.unread_sources: list[tuple[str, str]] = []  # of `envFrom`: a prefix and the cause
        self._lookup, self._pod_fields = lookup, pod_fields
        self._entries: dict[tuple[str, str], dict[str, bytes]] = {}
        self._characters_left = _MAX_EXPANDED_CHARACTERS
        for source in container.get("envFrom", []):
            self._add_source(source)
        for variable in container.get("env", []):
            name = variable["name"]
            if variable.get("valueFrom"):
                self.variables[name] = self._value_from(name, variable["valueFrom"])
            else:
                self.variables[name] = self.expand(variable.get("value") or "")

    def expand(self, text: str) -> Value:
        """Expands the `$(NAME)` and `$$` in a value, or in an item of `command` or `args`."""
        parts: dict[str, Value] = {}

        def text_of(name: str) -> str | None:
            if name not in parts:
                parts[name] = self.variables.get(name) or Value(None, self._why_unset(name))
                self._spend(_CHARACTERS_PER_NAME * len(parts[name].variables))
            self._spend(len(parts[name].text or ""))
            return parts[name].text

        expanded = replace_references(text, text_of)
        whole = next((part for name, part in parts.items() if text == f"$({name})"), None)
        return Value(
            text=expanded,
            problem=next((part.problem for part in parts.values() if part.problem), ""),
            variables=frozenset(parts).union(*(part.variables for part in parts.values())),
            secret_entry=whole.secret_entry if whole else None,
            is_secret=any(part.is_secret for part in parts.values()),
            env_from=next((part.env_from for part in parts.values() if part.env_from), ""),
        )

    def unread_source_of(self, name: str) -> str:
        """Returns why a source of `envFrom` that may set this variable is unread, or else ""."""
        return next((cause for prefix, cause in self.unread_sources if name.startswith(prefix)), "")

    def _why_unset(self, name: str) -> str:
        self._spend(len(self.unread_sources))
        return self.unread_source_of(name) or "no env or envFrom before it sets that variable"

    def _add_source(self, source: Object) -> None:
        prefix = str(source.get("prefix", ""))
        kind, reference = _reference_in(source, _ENV_FROM_KINDS)
        name = str(reference.get("name"))
        try:
            entries = as_variables(self._read(kind, name), kind, name)
        except UnresolvedReference as error:
            if not (isinstance(error, _Absent) and reference.get("optional") is True):
                self.unread_sources.append((prefix, str(error)))
            return
        for entry, text in entries.items():
            self._spend(_CHARACTERS_PER_NAME + len(prefix) + len(entry) + len(text))
            self.variables[prefix + entry] = Value(
                text,
                secret_entry=(name, entry) if kind == "Secret" else None,
                is_secret=kind == "Secret",
                env_from=f"the {kind} {name}",
            )

    def _value_from(self, variable: str, source: Object) -> Value:
        if field_path := dig(source, "fieldRef", "fieldPath"):
            if str(field_path) in self._pod_fields:
                return Value(self._pod_fields[str(field_path)])
            return Value(None, f"only a running pod knows its {field_path}")
        kind, reference = _reference_in(source, _VALUE_FROM_KINDS)
        name, entry = str(reference.get("name", "")), str(reference.get("key", ""))
        value = Value(None)
        if kind == "Secret":
            value = Value(None, secret_entry=(name, entry), is_secret=True)
        try:
            data = self._read(kind, name)
            if entry not in data:
                raise _Absent(f"the {kind} {name} has no key {entry}")
            self._spend(len(data[entry]))
            entries = as_variables({entry: data[entry]}, kind, name)
        except UnresolvedReference as error:
            is_skipped = isinstance(error, _Absent) and reference.get("optional") is True
            if is_skipped and variable in self.variables:
                return self.variables[variable]
            return replace(value, problem=str(error))
        return replace(value, text=entries[entry])

    def _read(self, kind: str, name: str) -> dict[str, bytes]:
        if not kind:
            raise UnresolvedReference("its source is neither a Secret nor a ConfigMap")
        if (kind, name) not in self._entries:
            self._entries[kind, name] = object_data(self._lookup, kind, name)
        return self._entries[kind, name]

    def _spend(self, characters: int) -> None:
        self._characters_left -= characters
        if self._characters_left < 0:
            raise BadField((), "a container's variables expand to more than the limit of 8 MiB")


def container_variables(
    container: Object, lookup: ObjectLookup, pod_fields: Mapping[str, str], warnings: list[str]
) -> dict[str, str]:
    """Returns the variables for a local process that stands for a container.

    A variable that cannot be resolved is left out with a warning, so the shell's value applies.
    """
    environment = Environment(container, lookup, pod_fields)
    warnings += [f"envFrom is left to this shell: {why}" for _, why in environment.unread_sources]
    values = {}
    for name, value in environment.variables.items():
        if value.text is None:
            warnings.append(f"{name} is taken from this shell: {value.problem}")
        else:
            values[name] = value.text
    return values


def lookup_in(documents: Sequence[Document], namespace: str) -> ObjectLookup:
    """Returns a lookup among manifests. What they lack may still exist in a cluster."""

    def lookup(kind: str, name: str) -> Object:
        if found := find_object(documents, kind, namespace, name):
            return found
        raise UnresolvedReference(f"the {kind} {name} of {namespace} is not among the manifests")

    return lookup


def env_from_sources(container: Object) -> list[str]:
    """Returns the sources of a container's `envFrom`, as `Value.env_from` names them."""
    references = (_reference_in(item, _ENV_FROM_KINDS) for item in container.get("envFrom", []))
    return [f"the {kind} {reference.get('name')}" for kind, reference in references]


def object_data(lookup: ObjectLookup, kind: str, name: str) -> dict[str, bytes]:
    """Returns the entries of a Secret or a ConfigMap. Raises `UnresolvedReference`."""
    source = lookup(kind, name)
    if not source:
        raise _Absent(f"the {kind} {name} does not exist")
    try:
        if kind == "Secret":
            return decode_secret(source)
        entries = text_entries(source, "data") | text_entries(source, "stringData")
        return {key: text.encode() for key, text in entries.items()}
    except ValueError:
        raise _malformed(kind, name) from None


def as_variables(data: Mapping[str, bytes], kind: str, name: str) -> dict[str, str]:
    """Returns the entries of a Secret or a ConfigMap as text. Raises `UnresolvedReference`."""
    try:
        entries = {key: content.decode() for key, content in data.items()}
    except UnicodeDecodeError:
        raise _malformed(kind, name) from None
    if any("\0" in key + text or "=" in key for key, text in entries.items()):
        raise UnresolvedReference(f"the {kind} {name} has an entry that cannot be a variable")
    return entries


def _malformed(kind: str, name: str) -> UnresolvedReference:
    return UnresolvedReference(f"the {kind} {name} needs text, and base64 under a Secret's data")


def _reference_in(source: Object, kinds: Mapping[str, str]) -> tuple[str, Object]:
    """Returns the kind that a source refers to, or "" for any other source, and the reference."""
    for field_name, kind in kinds.items():
        if isinstance(source.get(field_name), dict):
            return kind, source[field_name]
    return "", {}
