"""Names the bases of a service: the runtime or the configs that it is merged over."""

from typing import NamedTuple

from headrace_core.errors import BadField, FieldPath
from headrace_core.kube.objects import Object


class BaseName(NamedTuple):
    """One place where a base may be."""

    kind: str
    namespace: str | None  # None for a kind that has no namespaces
    name: str


class BadBaseField(BadField):
    """A field of a base is wrong. `base_path` is its path in that object."""

    def __init__(self, base: Object, path: FieldPath, problem: str) -> None:
        name = f"{base['kind']} {base['metadata']['name']}"
        super().__init__((), f"in the {name}, {BadField(path, problem)}")
        self.base, self.base_path = base, path
