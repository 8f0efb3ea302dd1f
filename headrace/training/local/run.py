"""Runs a job's gang on this machine, through the same lifecycle as on a cluster."""

import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from headrace.training.job import Job, RunTarget
from headrace.training.lifecycle import JobState, next_state, resumed
from headrace.training.local.launch import Launch, plan_launch
from headrace.training.local.process import RankProcess
from headrace_core.errors import BadInput
from manifests.accelerators import count_accelerators
from manifests.parse.documents import Document

_POLL_S = 0.05
_GRACE_S = 10
MAX_LOCAL_RANKS = 64


def this_machine() -> RunTarget:
    """Returns the target of a local run, with a free port for the rendezvous."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return RunTarget(local_port=probe.getsockname()[1])


class LocalRun:
    """Runs one job. Its constructor raises every error that needs no process to be found."""

    def __init__(self, job: Job, documents: Sequence[Document], gpu_ids: Sequence[str]) -> None:
        if job.suspended:
            raise BadInput("the job is suspended, and on this machine nothing could resume it")
        if len(job.ranks) > MAX_LOCAL_RANKS:
            raise BadInput(
                f"{len(job.ranks)} ranks are past this machine's limit of {MAX_LOCAL_RANKS}"
            )
        self.job, self.state, self.stop = job, JobState(), threading.Event()
        self._scratch = tempfile.TemporaryDirectory(prefix="headrace-job-")
        # Objects that name no namespace are the job's, as they would be on a cluster.
        default_metadata = {"namespace": job.namespace}
        bodies = [*job.objects, *(document.body for document in documents)]
        objects = [
            Document(body | {"metadata": default_metadata | body["metadata"]}, "", {})
            for body in bodies
            if isinstance(body.get("metadata"), dict)
        ]
        warnings = list(job.warnings)
        scratch = Path(self._scratch.name)
        launches = [plan_launch(job, rank, objects, scratch, warnings) for rank in job.ranks]
        self._launches = _share_gpus(job, launches, list(gpu_ids), warnings)
        self.warnings = list(dict.fromkeys(warnings))

    def run(
        self, on_line: Callable[[str, bytes], None], on_state: Callable[[JobState], None]
    ) -> JobState:
        """Runs attempts until the job has finished or `stop` is set, and leaves no process."""
        with self._scratch:
            state = self.state
            while not self.stop.wait(max(0, state.resume_s - time.monotonic())):
                with self._gang(on_line) as gang:
                    state = self._watch(gang, resumed(state))
                if state.phase in ("Failed", "Restarting"):
                    lines = (
                        line for p in gang if p.role.name == state.failed_rank for line in p.lines
                    )
                    state = replace(state, last_lines=tuple(lines))
                self.state = state
                on_state(state)
                if state.finished:
                    break
        return self.state

    def _watch(self, gang: Sequence[RankProcess], state: JobState) -> JobState:
        """Polls the ranks until the attempt is over, and returns the state after it."""
        while not (state.finished or state.stopped):
            self.state = state
            if self.stop.wait(_POLL_S):
                break
            state = next_state(state, self.job.policy, [p.status for p in gang], time.monotonic())
        return state

    @contextmanager
    def _gang(self, on_line: Callable[[str, bytes], None]) -> Iterator[list[RankProcess]]:
        """Starts every rank, and on leaving stops them all."""
        gang: list[RankProcess] = []
        try:
            for rank, launch in zip(self.job.ranks, self._launches, strict=True):
                gang.append(RankProcess(rank.role, launch, on_line))
            yield gang
        finally:
            with ExitStack() as closing:
                for process in gang:
                    closing.callback(process.close, time.monotonic() + _GRACE_S)
                    process.terminate()


def _share_gpus(
    job: Job, launches: list[Launch], free: list[str], warnings: list[str]
) -> list[Launch]:
    """Gives each rank GPUs of its own, if the machine has enough for all."""
    counts = [count_accelerators(rank.main) for rank in job.ranks]
    if sum(counts) > len(free):
        warnings.append(
            f"it asks for {sum(counts)} GPU(s) and this machine has {len(free) or 'none'}; "
            "running on what is here"
        )
        return launches
    ids = iter(free)
    shares = [",".join(next(ids) for _ in range(count)) for count in counts]
    return [
        launch._replace(env=launch.env | {"CUDA_VISIBLE_DEVICES": share}) if share else launch
        for launch, share in zip(launches, shares, strict=True)
    ]
