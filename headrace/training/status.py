"""Defines the status that `job status` prints and `JobClient` returns."""

from dataclasses import dataclass

from headrace.training.lifecycle import JobState, Phase


@dataclass(frozen=True)
class JobStatus:
    """A job's phase and, once it has finished, its exit code."""

    name: str
    namespace: str
    kind: str
    phase: Phase
    ranks: int
    retries: int
    exit_code: int | None  # None until it has finished
    message: str
    last_lines: tuple[str, ...]  # of the rank that failed last

    @classmethod
    def of(cls, name: str, namespace: str, kind: str, ranks: int, state: JobState) -> "JobStatus":
        return cls(
            name=name,
            namespace=namespace,
            kind=kind,
            phase=state.phase,
            ranks=ranks,
            retries=state.retries,
            exit_code=state.exit_code,
            message=state.message,
            last_lines=state.last_lines,
        )
