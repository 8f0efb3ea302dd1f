"""Replicas' output, from the files of `headrace up` or from a cluster's pods."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import httpx

from autoscaler.fleets.local.run_dir import RunDir
from headrace.terminal import print_warning
from headrace_core.errors import BadInput, HeadraceError
from headrace_core.kube.objects import dig
from headrace_core.text import strip_controls
from manifests.names import MODEL_CONTAINER, SERVICE_LABEL, shorten

_POLL_S = 0.5
Lines = AsyncIterator[bytes]


class Asked(NamedTuple):
    service: str  # NAME or NAMESPACE/NAME; empty for all
    follow: bool
    previous: bool
    tail: int

    def covers(self, namespace: str, name: str) -> bool:
        wanted_namespace, _, wanted = self.service.rpartition("/")
        return wanted_namespace in ("", namespace) and name in (wanted or name, shorten(wanted))


async def show_local_logs(admin: httpx.Client, asked: Asked) -> None:
    async def find() -> dict[str, Lines]:
        services = admin.get("/status").raise_for_status().json()
        chosen = [s for s in services if asked.covers(s["namespace"], s["name"])]
        if not chosen:
            raise BadInput(f"there is no service {asked.service}; `headrace status` lists them")
        if asked.previous:
            files = {
                s["name"]: run_dir.failed_log_file(f"{s['namespace']}/{s['name']}") for s in chosen
            }
        else:
            files = {r["id"]: run_dir.log_file(r["id"]) for s in chosen for r in s["replicas"]}
        return {name: _file_lines(file, asked) for name, file in files.items() if file.exists()}

    folder = admin.get("/logs").raise_for_status().json()["folder"]
    if not folder or not Path(folder).is_dir():
        raise BadInput(
            f"the logs of {admin.base_url} are not on this machine; for a cluster, use --context"
        )
    run_dir = RunDir(Path(folder))
    await _show(find, asked)


async def show_cluster_logs(context: str | None, asked: Asked) -> None:
    from headrace_core.kube.client import PODS, connect

    async def find() -> dict[str, Lines]:
        namespace = asked.service.rpartition("/")[0] or api.namespace
        listing = await api.request(
            "GET", PODS.path(namespace), None, "json", labelSelector=SERVICE_LABEL
        )
        query = {"container": MODEL_CONTAINER, "tailLines": str(asked.tail)}
        query |= {"follow": str(asked.follow).lower(), "previous": str(asked.previous).lower()}
        return {
            pod["metadata"]["name"]: api.lines(f"{PODS.path_of(pod)}/log", **query)
            for pod in listing["items"]
            if asked.covers(namespace, pod["metadata"]["labels"][SERVICE_LABEL])
            for status in dig(pod, "status", "containerStatuses") or []
            if status["name"] == MODEL_CONTAINER
            and (status["restartCount"] or not (asked.previous or "waiting" in status["state"]))
        }

    async with connect(context, streams=True) as api:
        await _show(find, asked)


async def _show(find: Callable[[], Awaitable[dict[str, Lines]]], asked: Asked) -> None:
    async def copy(name: str, lines: Lines) -> None:
        try:
            async for line in lines:
                print(
                    strip_controls(f"[{name}] {line.decode(errors='replace').rstrip()}"), flush=True
                )
        except HeadraceError as error:  # a pod that has just gone must not end the others
            print_warning(f"{name}: {error}")

    if not (found := await find()):
        print_warning("no replica has failed" if asked.previous else "no replica is running")
    copying: dict[str, asyncio.Task[None]] = {}
    while asked.follow:
        for name in found.keys() - copying.keys():
            copying[name] = asyncio.create_task(copy(name, found[name]))
        await asyncio.sleep(_POLL_S)
        for task in filter(asyncio.Task.done, copying.values()):
            task.result()
        found = await find()
    for name, lines in found.items():
        await copy(name, lines)


async def _file_lines(file: Path, asked: Asked) -> Lines:
    with suppress(FileNotFoundError), file.open("rb") as stream:
        *lines, unfinished = stream.read().split(b"\n")
        for line in lines[max(0, len(lines) - asked.tail) :]:
            yield line
        there = asked.follow
        while there:
            await asyncio.sleep(_POLL_S)
            there = file.exists()  # and one more read after it has gone, for its last words
            *lines, unfinished = (unfinished + stream.read()).split(b"\n")
            for line in lines:
                yield line
        if unfinished:
            yield unfinished
