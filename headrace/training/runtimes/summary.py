"""Defines what `JobClient` says of each runtime."""

from dataclasses import dataclass

from headrace.training.runtimes.catalog import BadRuntime, RuntimeEntry, Source
from headrace.training.runtimes.read import Framework, read_runtime


@dataclass(frozen=True)
class RuntimeSummary:
    """A runtime's name, where it was found, and what it gives a job that overrides nothing."""

    name: str
    kind: str
    source: Source
    framework: Framework | None = None
    nodes: int | None = None
    image: str | None = None
    problem: str = ""  # why no job can use it; the three fields above are then None

    @classmethod
    def of(cls, entry: RuntimeEntry) -> "RuntimeSummary":
        try:
            runtime = read_runtime(entry)
        except BadRuntime as error:  # one runtime must not hide the others
            return cls(entry.name, entry.kind, entry.source, problem=str(error))
        image = runtime.trainer.template["spec"]["containers"][0].get("image")
        nodes = runtime.nodes or 1
        return cls(entry.name, entry.kind, entry.source, runtime.framework, nodes, image)
