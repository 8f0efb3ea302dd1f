"""Provides `JobClient`, which runs a Python function as a training job."""

import asyncio
import secrets
import sys
import tempfile
import threading
import warnings
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from headrace.training.function import program_for, trainer_for
from headrace.training.job import Job, RunTarget
from headrace.training.kubernetes import manage
from headrace.training.kubernetes.observe import read_job
from headrace.training.kubernetes.runtimes import read_cluster_runtimes
from headrace.training.kubernetes.wait import read_logs, wait_for_job
from headrace.training.local.run import LocalRun, this_machine
from headrace.training.output import format_line
from headrace.training.read import MAX_NAME, parse_job
from headrace.training.runtimes.catalog import Catalog, ClusterRuntimes, RuntimeEntry
from headrace.training.runtimes.read import read_runtime
from headrace.training.runtimes.summary import RuntimeSummary
from headrace.training.status import JobStatus
from headrace_core.errors import BadInput, HeadraceError
from headrace_core.gpus import visible_gpus
from headrace_core.kube.client import KubeClient, connect
from headrace_core.kube.objects import Object
from manifests.parse.documents import Document, manifest_files, read_documents
from manifests.parse.metadata import to_valid_name

_Result = TypeVar("_Result")


class JobClient:
    """Runs jobs in a namespace of the kubeconfig's cluster or, with `local`, on this machine.

    >>> client = JobClient()
    >>> name = client.submit(train, args=[3], nodes=2, resources={"nvidia.com/gpu": 8})
    >>> client.wait(name).exit_code
    0

    `runtime_files` are files or folders with TrainingRuntimes, which win over the cluster's.

    Methods raise `BadInput` for what the caller got wrong, and otherwise `HeadraceError`.
    """

    def __init__(
        self,
        *,
        local: bool = False,
        namespace: str | None = None,
        context: str | None = None,
        runtime_files: str | Path | Sequence[str | Path] = (),
    ) -> None:
        self._backend = _LocalBackend() if local else _ClusterBackend(namespace, context)
        paths = [runtime_files] if isinstance(runtime_files, str | Path) else runtime_files
        self._runtime_files = [Path(path) for path in paths]

    def runtimes(self) -> list[RuntimeSummary]:
        """Returns the runtimes that `submit` takes by name: the files', the cluster's and ours."""
        catalog = Catalog(self._documents(), self._backend.runtimes(""))
        for kind in catalog.cluster.forbidden if catalog.cluster else ():
            warnings.warn(f"you may not list the cluster's {kind}s", stacklevel=2)
        by_name: dict[str, RuntimeEntry] = {}
        for entry in catalog.entries():
            by_name.setdefault(entry.name, entry)
        return [RuntimeSummary.of(entry) for entry in by_name.values()]

    def submit(
        self,
        function: Callable[..., object],
        *,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        nodes: int | None = None,
        resources: Mapping[str, str | float] | None = None,
        runtime: str = "torch-distributed",
        processes_per_node: int | None = None,
        image: str | None = None,
        env: Mapping[str, str] | None = None,
        pod: Mapping[str, Any] | None = None,
        annotations: Mapping[str, str] | None = None,
        name: str | None = None,
    ) -> str:
        """Starts a TrainJob that calls `function`, and returns its name.

        The function is sent as source, so it must do its own imports. `runtime` is the name of
        one of `runtimes()`, which gives whatever is not stated here. `resources` are each node's,
        and `pod` is merged into each pod's spec.
        """
        program = program_for(function, args, kwargs or {})
        catalog = Catalog(self._documents(), self._backend.runtimes(runtime))
        kind = catalog.kind_of(runtime)
        chosen = read_runtime(catalog.find(runtime, kind, "", [], any_namespace=True))
        trainer = trainer_for(program, env or {}, chosen, self._backend.python)
        trainer["resourcesPerNode"] = {"limits": dict(resources or {})}
        options = {"numNodes": nodes, "numProcPerNode": processes_per_node, "image": image}
        trainer |= {field: value for field, value in options.items() if value is not None}
        stem = to_valid_name(function.__name__)[: MAX_NAME - 7].rstrip("-")
        name = name or f"{stem}-{secrets.token_hex(3)}"
        targets = [{"name": group.name} for group in chosen.groups]
        overrides = [{"targetJobs": targets, "spec": dict(pod or {})}]
        spec = {
            "runtimeRef": {"name": runtime, "kind": kind},
            "trainer": trainer,
            "podTemplateOverrides": overrides,
        }
        manifest = {
            "apiVersion": "trainer.kubeflow.org/v1alpha1",
            "kind": "TrainJob",
            "metadata": {"name": name, "annotations": dict(annotations or {})},
            "spec": spec,
        }
        for warning in self._backend.submit(manifest, catalog):
            warnings.warn(f"{name}: {warning}", stacklevel=2)
        return name

    def wait(self, name: str, timeout_s: float | None = None) -> JobStatus:
        """Waits until the job has succeeded or failed. After a `TimeoutError` it runs on."""
        self._backend.wait(name, timeout_s)
        return self.status(name)

    def status(self, name: str) -> JobStatus:
        """Returns the job's present status."""
        return self._backend.status(name)

    def logs(self, name: str) -> list[str]:
        """Returns the ranks' output so far, each line after its rank's name in brackets."""
        return self._backend.logs(name)

    def delete(self, name: str) -> None:
        """Stops the job if it runs, and removes it with its logs."""
        self._backend.delete(name)

    def _documents(self) -> list[Document]:
        """Reads the runtimes' files, at each call, so that a notebook sees an edit to them."""
        files = (file for path in self._runtime_files for file in manifest_files(path))
        return [document for file in files for document in read_documents(file)]


class _ClusterBackend:
    """Runs jobs on a cluster, with a new connection for each call."""

    python = "python3"

    def __init__(self, namespace: str | None, context: str | None) -> None:
        self._namespace, self._context = namespace, context

    def runtimes(self, name: str) -> ClusterRuntimes | None:
        return self._call(lambda api, namespace: read_cluster_runtimes(api, namespace, name))

    def submit(self, manifest: Object, catalog: Catalog) -> list[str]:
        return self._call(
            lambda api, namespace: manage.submit(
                api, parse_job(manifest, RunTarget(namespace), catalog)
            )
        )

    def wait(self, name: str, timeout_s: float | None) -> None:
        self._call(
            lambda api, namespace: wait_for_job(api, namespace, name, None, lambda _: None),
            timeout_s,
        )

    def status(self, name: str) -> JobStatus:
        return self._call(lambda api, namespace: manage.status_of(api, namespace, name))

    def logs(self, name: str) -> list[str]:
        async def read(api: KubeClient, namespace: str) -> None:
            snapshot = await read_job(api, namespace, name)
            await read_logs(api, snapshot, lambda rank, line: lines.append(format_line(rank, line)))

        lines: list[str] = []
        self._call(read)
        return lines

    def delete(self, name: str) -> None:
        self._call(lambda api, namespace: manage.delete(api, namespace, name))

    def _call(
        self, work: Callable[[KubeClient, str], Awaitable[_Result]], timeout_s: float | None = None
    ) -> _Result:
        """Runs `work` on a thread of its own, since a notebook's already has an event loop."""

        async def main() -> _Result:
            async with connect(self._context) as api, asyncio.timeout(timeout_s):
                return await work(api, self._namespace or api.namespace)

        def run() -> None:
            with runner:  # closing it cancels the work, as after the caller's Ctrl-C
                runner.run(stop.wait())

        runner, stop = asyncio.Runner(loop_factory=asyncio.new_event_loop), asyncio.Event()
        loop = runner.get_loop()
        threading.Thread(target=run, daemon=True).start()
        try:
            return asyncio.run_coroutine_threadsafe(main(), loop).result()
        finally:
            loop.call_soon_threadsafe(stop.set)


class _LocalJob:
    """Runs one job on a thread, with its output in a file."""

    def __init__(self, job: Job, documents: Sequence[Document]) -> None:
        self.run = LocalRun(job, documents, [gpu.id for gpu in visible_gpus()])
        self.output = tempfile.NamedTemporaryFile(buffering=0)  # noqa: SIM115, `delete` closes it
        self.ended: Future[None] = Future()
        threading.Thread(target=self._work, daemon=True).start()

    def _work(self) -> None:
        def save_line(rank: str, line: bytes) -> None:
            self.output.write(f"{format_line(rank, line)}\n".encode())

        try:
            self.run.run(save_line, lambda _: None)
            self.ended.set_result(None)
        except Exception as error:
            self.ended.set_exception(HeadraceError(f"the job could not be run: {error}"))


class _LocalBackend:
    """Runs jobs on this machine. Only the client that submitted a job knows it."""

    python = sys.executable

    def __init__(self) -> None:
        self._jobs: dict[str, _LocalJob] = {}

    def runtimes(self, name: str) -> ClusterRuntimes | None:
        return None

    def submit(self, manifest: Object, catalog: Catalog) -> list[str]:
        job = parse_job(manifest, this_machine(), catalog)
        if job.name in self._jobs:
            raise BadInput(f"the job {job.name} exists; delete it, or rename this one")
        self._jobs[job.name] = _LocalJob(job, catalog.documents)
        return self._jobs[job.name].run.warnings

    def wait(self, name: str, timeout_s: float | None) -> None:
        self._job(name).ended.result(timeout_s)

    def status(self, name: str) -> JobStatus:
        job, state = self._job(name).run.job, self._job(name).run.state
        return JobStatus.of(name, job.namespace, job.kind, len(job.ranks), state)

    def logs(self, name: str) -> list[str]:
        return Path(self._job(name).output.name).read_text("utf-8", "replace").split("\n")[:-1]

    def delete(self, name: str) -> None:
        job = self._job(name)
        job.run.stop.set()
        job.ended.exception()
        job.output.close()
        del self._jobs[name]

    def _job(self, name: str) -> _LocalJob:
        if name not in self._jobs:
            raise BadInput(f"this client has no job {name}")
        return self._jobs[name]
