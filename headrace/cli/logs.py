"""Defines `headrace logs`, which prints replicas' output from `up`'s files or a cluster's pods."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

from typer import Argument, Option, Typer

from headrace.cli.connect import ADMIN_PORT, http_client, targets_cluster
from headrace.cli.options import AdminUrl, Context, examples
from headrace.cli.terminal import print_warning
from headrace_core.errors import BadInput, HeadraceError
from headrace_core.kube.objects import Object, dig
from headrace_core.text import strip_controls
from manifests.names import MODEL_CONTAINER, SERVICE_LABEL, shorten

if TYPE_CHECKING:
    import httpx

app = Typer()
_POLL_S = 0.5
_Lines = AsyncIterator[bytes]


class _LogQuery(NamedTuple):
    """The logs that the user asked for."""

    service: str  # NAME or NAMESPACE/NAME; empty for all
    follow: bool
    previous: bool
    tail: int

    def matches(self, namespace: str, name: str) -> bool:
        """Returns whether a service is asked for. A pod's label has a long name shortened."""
        wanted_namespace, _, wanted_name = self.service.rpartition("/")
        if wanted_namespace and wanted_namespace != namespace:
            return False
        return not wanted_name or name in (wanted_name, shorten(wanted_name))


@app.command(
    rich_help_panel="Services",
    epilog=examples("headrace logs llama --follow", "headrace logs team/llama --previous"),
)
def logs(
    service: Annotated[str, Argument(help="NAME or NAMESPACE/NAME. Default: all.")] = "",
    follow: Annotated[
        bool, Option("--follow", "-f", help="Keep printing, for new replicas too.")
    ] = False,
    previous: Annotated[bool, Option("--previous", "-p", help="Of replicas that failed.")] = False,
    tail: Annotated[int, Option(min=0, help="How many earlier lines of each replica.")] = 200,
    url: AdminUrl = None,
    context: Context = None,
) -> None:
    """Show what a service's replicas have written."""
    query = _LogQuery(service=service, follow=follow, previous=previous, tail=tail)
    if targets_cluster(url, context, ADMIN_PORT):
        asyncio.run(_print_cluster_logs(context, query))
    else:
        with http_client(url or f"http://127.0.0.1:{ADMIN_PORT}") as admin:
            asyncio.run(_print_local_logs(admin, query))


async def _print_local_logs(admin: "httpx.Client", query: _LogQuery) -> None:
    from autoscaler.fleets.local.run_dir import RunDir

    folder = admin.get("/logs").raise_for_status().json()["folder"]
    if not folder or not Path(folder).is_dir():
        raise BadInput(
            f"the logs of {admin.base_url} are not on this machine; for a cluster, use --context"
        )
    run_dir = RunDir(Path(folder))

    async def list_logs() -> dict[str, _Lines]:
        statuses = admin.get("/status").raise_for_status().json()
        services = [s for s in statuses if query.matches(s["namespace"], s["name"])]
        if not services:
            raise BadInput(f"there is no service {query.service}; `headrace status` lists them")
        files = {}
        for service in services:
            if query.previous:
                key = f"{service['namespace']}/{service['name']}"
                files[service["name"]] = run_dir.failed_log_file(key)
            else:
                for replica in service["replicas"]:
                    files[replica["id"]] = run_dir.log_file(replica["id"])
        return {name: _tail_file(file, query) for name, file in files.items() if file.exists()}

    await _print_logs(list_logs, query)


async def _tail_file(file: Path, query: _LogQuery) -> _Lines:
    """Yields a file's last lines and, with `--follow`, new ones until the file is deleted."""
    from autoscaler.fleets.local.log_files import rotated_file

    earlier = b""
    with suppress(FileNotFoundError):
        earlier = rotated_file(file).read_bytes()
    with suppress(FileNotFoundError), file.open("rb") as stream:
        *lines, partial_line = (earlier + stream.read()).split(b"\n")
        for line in lines[max(0, len(lines) - query.tail) :]:
            yield line
        following = query.follow
        while following:
            await asyncio.sleep(_POLL_S)
            following = file.exists()  # checked before the read, so that no last line is lost
            if os.fstat(stream.fileno()).st_size < stream.tell():  # it was full, and truncated
                stream.seek(0)
            *lines, partial_line = (partial_line + stream.read()).split(b"\n")
            for line in lines:
                yield line
        if partial_line:
            yield partial_line


async def _print_cluster_logs(context: str | None, query: _LogQuery) -> None:
    from headrace_core.kube.client import PODS, connect

    parameters = {
        "container": MODEL_CONTAINER,
        "tailLines": str(query.tail),
        "follow": str(query.follow).lower(),
        "previous": str(query.previous).lower(),
    }

    async def list_logs() -> dict[str, _Lines]:
        namespace = query.service.rpartition("/")[0] or api.namespace
        listing = await api.list_all(PODS.path(namespace), labelSelector=SERVICE_LABEL)
        return {
            pod["metadata"]["name"]: api.lines(f"{PODS.path_of(pod)}/log", **parameters)
            for pod in listing.items
            if query.matches(namespace, pod["metadata"]["labels"][SERVICE_LABEL])
            and _has_log(pod, query.previous)
        }

    async with connect(context, streams=True) as api:
        await _print_logs(list_logs, query)


def _has_log(pod: Object, previous: bool) -> bool:
    """Returns whether the pod's model container has started or, for `previous`, restarted."""
    for status in dig(pod, "status", "containerStatuses") or []:
        if status["name"] == MODEL_CONTAINER:
            if status["restartCount"]:
                return True
            return not previous and "waiting" not in status["state"]
    return False


async def _print_logs(
    list_logs: Callable[[], Awaitable[dict[str, _Lines]]], query: _LogQuery
) -> None:
    """Prints each replica's log in turn or, with `--follow`, all of them at once for ever."""
    logs_by_replica = await list_logs()
    if not logs_by_replica:
        print_warning("no replica has failed" if query.previous else "no replica is running")
    if not query.follow:
        for name, lines in logs_by_replica.items():
            await _print_lines(name, lines)
        return
    tasks: dict[str, asyncio.Task[None]] = {}
    while True:
        for name in logs_by_replica.keys() - tasks.keys():
            tasks[name] = asyncio.create_task(_print_lines(name, logs_by_replica[name]))
        await asyncio.sleep(_POLL_S)
        for task in tasks.values():
            if task.done():
                task.result()  # raises its error, such as a closed standard output
        logs_by_replica = await list_logs()


async def _print_lines(name: str, lines: _Lines) -> None:
    try:
        async for line in lines:
            print(strip_controls(f"[{name}] {line.decode(errors='replace').rstrip()}"), flush=True)
    except HeadraceError as error:  # a pod that has just gone must not end the others' logs
        print_warning(f"{name}: {error}")
