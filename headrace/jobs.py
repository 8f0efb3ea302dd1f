"""What the `job` commands do and print."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Concatenate, NoReturn, ParamSpec, TypeVar

from headrace.terminal import err, out, print_error, print_warning, start_logging
from headrace.training.job import RunTarget
from headrace.training.lifecycle import JobState
from headrace.training.output import format_line
from headrace.training.read import is_job, one_job
from headrace.training.status import JobStatus
from headrace_core.errors import BadInput
from headrace_core.kube.objects import dig
from headrace_core.text import strip_controls
from manifests.parse.documents import Document
from manifests.read import is_service

if TYPE_CHECKING:
    from headrace_core.kube.client import KubeClient

_Args = ParamSpec("_Args")
_Result = TypeVar("_Result")
_UNATTENDED = (
    "the cluster has no job controller, so the gang is restarted, made to give way and cleaned up "
    "only while `headrace job wait {}` runs; `headrace install --job-controller` adds one"
)


def _print_line(rank: str, line: bytes) -> None:
    sys.stdout.write(f"{format_line(rank, line)}\n")  # in one piece: ranks write from threads
    sys.stdout.flush()


class _Narrator:
    def __init__(self) -> None:
        self._last = ("Created", "")

    def __call__(self, state: JobState) -> None:
        if not state.finished and (state.phase, state.message) != self._last:
            self._last = state.phase, state.message
            err.print(strip_controls(": ".join(filter(None, self._last))), style="dim")


def exit_with(state: JobState) -> NoReturn:
    if state.exit_code:
        lines = "".join(f"\n  {line}" for line in state.last_lines)
        print_error(f"the job failed: {state.message}" + f". Its last lines:{lines}" * bool(lines))
    else:
        err.print(
            strip_controls(": ".join(filter(None, (state.phase, state.message)))), style="dim"
        )
    sys.exit(state.exit_code)


def run_here(documents: Sequence[Document]) -> JobState:
    from headrace.training.local.run import LocalRun, this_machine
    from headrace_core.gpus import visible_gpus

    job = one_job(documents, this_machine())
    run = LocalRun(job, documents, [gpu.id for gpu in visible_gpus()])
    for warning in run.warnings:
        print_warning(f"{job.name}: {warning}")
    return run.run(_print_line, _Narrator())


def on_cluster(
    context: str | None,
    work: Callable[Concatenate["KubeClient", _Args], Awaitable[_Result]],
    *args: _Args.args,
    **kwargs: _Args.kwargs,
) -> _Result:
    from headrace_core.kube.client import connect

    async def main() -> _Result:
        async with connect(context, streams=True) as api:
            return await work(api, *args, **kwargs)

    start_logging()
    return asyncio.run(main())


def _locate(api: "KubeClient", job: str, namespace: str | None) -> tuple[str, str]:
    own, _, name = job.rpartition("/")
    return own or namespace or api.namespace, name


async def submit_files(
    api: "KubeClient", documents: Sequence[Document], namespace: str | None, detach: bool
) -> JobState | None:
    from headrace.install import has_job_controller
    from headrace.training.kubernetes import manage
    from headrace.training.kubernetes.wait import wait_for_job

    job = one_job(documents, RunTarget(namespace or api.namespace))
    if namespace not in (None, job.namespace):
        raise BadInput(f"the manifest names the namespace {job.namespace}, not {namespace}")
    others = [d for d in documents if not is_job(d) and d.body.get("kind") != "Node"]
    for document in others:
        if is_service(document):
            raise BadInput(f"{document.locate()}: is not a job; a service is for `headrace apply`")
        if not (document.body.get("apiVersion") and dig(document.body, "metadata", "name")):
            raise BadInput(f"{document.locate()}: an object needs apiVersion and metadata.name")
    key = f"{job.namespace}/{job.name}"
    warnings = await manage.submit(api, job, [document.body for document in others])
    expires = job.policy.keep_s is not None
    if (detach or expires) and not await has_job_controller(api):
        warnings += [_UNATTENDED.format(key)] * detach
        warnings += ["ttlSecondsAfterFinished needs the job controller"] * expires
    for warning in warnings:
        print_warning(f"{job.name}: {warning}")
    err.print(strip_controls(f"Submitted {key} to {api.context}, with {len(job.ranks)} pod(s)."))
    if detach:
        return None
    try:
        return await wait_for_job(api, job.namespace, job.name, _print_line, _Narrator())
    except asyncio.CancelledError:
        err.print(f"The job runs on: `headrace job wait {key}`, or `headrace job delete {key}`.")
        raise


async def wait(api: "KubeClient", job: str, namespace: str | None) -> JobState:
    from headrace.training.kubernetes.wait import wait_for_job

    return await wait_for_job(api, *_locate(api, job, namespace), None, _Narrator())


async def show_logs(
    api: "KubeClient", job: str, namespace: str | None, follow: bool
) -> JobState | None:
    from headrace.training.kubernetes.observe import read_job
    from headrace.training.kubernetes.wait import read_logs, wait_for_job

    where = _locate(api, job, namespace)
    if follow:
        return await wait_for_job(api, *where, _print_line, _Narrator())
    found = await read_job(api, *where)
    if not found.current(found.pods):
        print_warning(f"the job has no pod now; `headrace job status {job}` says why")
    await read_logs(api, found, _print_line)
    return None


async def statuses(api: "KubeClient", job: str, namespace: str | None) -> list[JobStatus]:
    from headrace.training.kubernetes.manage import status_of, statuses_in

    namespace, name = _locate(api, job, namespace)
    return [await status_of(api, namespace, name)] if name else await statuses_in(api, namespace)


def show_statuses(found: Sequence[JobStatus], with_lines: bool) -> None:
    from rich.table import Table

    table = Table("JOB", "KIND", "PHASE", "PODS", "RETRIES", "EXIT", box=None, pad_edge=False)
    for job in found:
        code = "" if job.exit_code is None else job.exit_code
        cells = (job.name, job.kind, job.phase, job.ranks, job.retries, code)
        table.add_row(*(strip_controls(str(cell)) for cell in cells))
    out.print(table, "")
    for job in found:
        if job.message:
            out.print(strip_controls(f"{job.name}: {job.message}"))
        for line in job.last_lines if with_lines else ():
            out.print(strip_controls(f"  {line}"))


async def hold(api: "KubeClient", job: str, namespace: str | None, held: bool) -> None:
    from headrace.install import has_job_controller
    from headrace.training.kubernetes import manage

    where = _locate(api, job, namespace)
    await manage.set_suspended(api, *where, held)
    if not held and not await has_job_controller(api):
        print_warning(_UNATTENDED.format("/".join(where)))
    out.print(strip_controls(f"{'Suspended' if held else 'Resumed'} {'/'.join(where)}."))


async def delete(api: "KubeClient", job: str, namespace: str | None) -> None:
    from headrace.training.kubernetes import manage

    await manage.delete(api, *(where := _locate(api, job, namespace)))
    out.print(strip_controls(f"Deleted {'/'.join(where)}."))
