"""What users are told of a job."""

from dataclasses import dataclass

from headrace.training.lifecycle import JobState, Phase


@dataclass(frozen=True)
class JobStatus:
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
        told = (state.retries, state.exit_code, state.message, state.last_lines)
        return cls(name, namespace, kind, state.phase, ranks, *told)
