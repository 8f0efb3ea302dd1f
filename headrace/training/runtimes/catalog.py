"""Finds a runtime by name: among the files, else in the cluster, else among the built-in ones."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from headrace_core.errors import BadField, BadInput, FieldPath, closest
from headrace_core.kube.objects import Object, dig
from manifests.parse.documents import Document, read_documents

GROUP = "trainer.kubeflow.org"
NAMESPACED, CLUSTER_WIDE = KINDS = ("TrainingRuntime", "ClusterTrainingRuntime")
BUILT_IN_PREFIX = "built-in/"  # names a built-in runtime even where another has its name
_ALIASES = {"ray-distributed": "ray"}
_REF = ("spec", "runtimeRef")
_MAX_NAMES_SHOWN = 12

Source = Literal["file", "cluster", "built-in"]


class BadRuntime(BadInput):
    """A runtime is wrong. The message says where, so the job's own place must not be added."""


class RuntimeEntry(NamedTuple):
    """A runtime that has been found and not yet validated."""

    body: Object
    source: Source
    document: Document | None = None  # of one from a file

    @property
    def name(self) -> str:
        return str(dig(self.body, "metadata", "name"))

    @property
    def namespace(self) -> str:
        return str(dig(self.body, "metadata", "namespace") or "")

    @property
    def kind(self) -> str:
        return closest(str(self.body["kind"]), KINDS) or CLUSTER_WIDE

    def locate(self, path: FieldPath = ()) -> str:
        """Returns the file and line of a field or, without a file, which runtime this is."""
        if self.document:
            return self.document.locate(path)
        if self.source == "built-in":
            return f"the built-in runtime {self.name}"
        return f"the cluster's {self.kind} {f'{self.namespace}/{self.name}'.lstrip('/')}"

    @contextmanager
    def locating_errors(self) -> Iterator[None]:
        """Turns a `BadField`, whose path is in this runtime, into a `BadRuntime`."""
        try:
            yield
        except BadField as error:
            raise BadRuntime(f"{self.locate(error.path)}: {error}") from None


class ClusterRuntimes(NamedTuple):
    """The runtimes that a cluster offers to one namespace."""

    objects: tuple[Object, ...] = ()
    forbidden: tuple[str, ...] = ()  # the kinds that the user may not read


def is_runtime(document: Document) -> bool:
    """Returns whether a document is a runtime. A misspelt kind counts, so that it is reported."""
    kind = str(document.body.get("kind"))
    return "Serving" not in kind and closest(kind, KINDS) is not None


@cache
def _built_in_entries() -> tuple[RuntimeEntry, ...]:
    documents = read_documents(Path(__file__).with_name("built-in.yaml"))
    return tuple(RuntimeEntry(document.body, "built-in") for document in documents)


def built_in(name: str) -> RuntimeEntry | None:
    """Returns the built-in runtime of this name, if there is one."""
    name = name.removeprefix(BUILT_IN_PREFIX)
    return next((e for e in _built_in_entries() if e.name == _ALIASES.get(name, name)), None)


@dataclass(frozen=True)
class Catalog:
    """The runtimes that a job can name. `cluster` is None where none was asked."""

    documents: Sequence[Document] = ()
    cluster: ClusterRuntimes | None = None

    def entries(self) -> list[RuntimeEntry]:
        """Returns every runtime, with those that win over others of their name first."""
        files = [RuntimeEntry(d.body, "file", d) for d in self.documents if is_runtime(d)]
        objects = self.cluster.objects if self.cluster else ()
        cluster = [RuntimeEntry(body, "cluster") for body in objects]
        ordered = (sorted(e, key=lambda e: e.kind != NAMESPACED) for e in (files, cluster))
        return [*(entry for entries in ordered for entry in entries), *_built_in_entries()]

    def kind_of(self, name: str) -> str:
        """Returns the kind to look for when only a name is given: the namespace's own first."""
        return next((entry.kind for entry in self.entries() if entry.name == name), CLUSTER_WIDE)

    def in_files(self, name: str, kind: str) -> bool:
        """Returns whether the files define this runtime, so that no cluster need be asked."""
        return any((e.source, e.name, e.kind) == ("file", name, kind) for e in self.entries())

    def find(
        self, name: str, kind: str, namespace: str, warnings: list[str], *, any_namespace: bool
    ) -> RuntimeEntry:
        """Returns the runtime of a job in `namespace`. Raises `BadField` for its `runtimeRef`.

        With `any_namespace`, as for a job whose manifest states none, a TrainingRuntime among the
        files is taken whatever namespace it was exported from.
        """
        named = [e for e in self.entries() if e.name == name and e.source != "built-in"]
        matches = [entry for entry in named if entry.kind == kind]
        in_files = [entry for entry in matches if entry.document]
        if kind == NAMESPACED:
            own = [entry for entry in in_files if entry.namespace in ("", namespace)]
            in_files = own or (in_files if any_namespace else [])
        if len(in_files) > 1:
            first, second = (entry.locate(("metadata", "name")) for entry in in_files[:2])
            raise BadRuntime(
                f"{second}: metadata.name: {name} is also defined at {first}; remove one"
            )
        if found := in_files or [entry for entry in matches if entry.source == "cluster"]:
            return found[0]

        field, problem = self._why_not_found(name, kind, namespace, named)
        if entry := built_in(name):
            if problem and not name.startswith(BUILT_IN_PREFIX):
                warnings.append(f"the built-in runtime {name} is used, since {problem}")
            return entry
        raise BadField((*_REF, field), problem or self._unknown(name, kind))

    def _why_not_found(
        self, name: str, kind: str, namespace: str, named: Sequence[RuntimeEntry]
    ) -> tuple[str, str]:
        """Returns the field to blame, and what hides a runtime of this name, if anything does."""
        if self.cluster and kind in self.cluster.forbidden:
            fix = "ask for the right to get them, or add the runtime to the files"
            return "name", f"you may not read the cluster's {kind}s; {fix}"
        if other := next((entry for entry in named if entry.kind == kind), None):
            problem = f"{name} at {other.locate()} is for the namespace {other.namespace}"
            return "name", f"{problem}, and the job is in {namespace}; give both the same"
        if named:
            problem = f"{name} is a {named[0].kind}, not a {kind}"
            return "kind", f"{problem}; set runtimeRef.kind to {named[0].kind}"
        return "name", ""

    def _unknown(self, name: str, kind: str) -> str:
        names = list(dict.fromkeys(entry.name for entry in self.entries()))
        if suggestion := closest(name, names):
            fix = f"did you mean {suggestion}?"
        else:
            fix = f"use one of {', '.join(names[:_MAX_NAMES_SHOWN])}, or add it to the files."
        if self.cluster is None:
            export = f"kubectl get {kind.lower()} {name} -o yaml"
            fix += f" No cluster is asked here; `{export}` gives the file of one that it has"
        return f"there is no runtime {name!r}; {fix.removesuffix('.')}"
