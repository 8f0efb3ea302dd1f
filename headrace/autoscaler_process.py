"""Puts an autoscaler process together from a fleet, the control loop and a server."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path

import aiohttp

from autoscaler.admin import admin_app
from autoscaler.fleets.interface import Fleet
from autoscaler.fleets.local.fleet import LocalFleet
from autoscaler.fleets.local.machine import Machine
from autoscaler.fleets.local.process import HEADRACE_COMMAND, Launcher
from autoscaler.fleets.local.run_dir import RunDir
from autoscaler.load import LoadReader
from autoscaler.loop import ControlLoop
from autoscaler.observability.recorder import Recorder
from autoscaler.probe import Prober
from headrace_core.gpus import visible_gpus
from manifests.names import Group
from manifests.spec import EngineName
from serve.engines.choose import find_vllm
from serve.server import serving


@asynccontextmanager
async def local_fleet(
    folder: Path, engine: EngineName, spares: int, token: str
) -> AsyncIterator[Fleet]:
    gpu_ids = tuple(gpu.id for gpu in visible_gpus())
    machine = Machine(engine, gpu_ids, bool(find_vllm()), os.cpu_count() or 1, spares)
    run_dir = RunDir(folder)
    launcher = Launcher(HEADRACE_COMMAND, run_dir, machine, token)
    fleet = LocalFleet(run_dir, machine, launcher, Prober(), token)
    yield fleet
    await fleet.drain_all()  # not after a crash: the next autoscaler takes the replicas over


@asynccontextmanager
async def kube_fleet(group: Group, context: str | None) -> AsyncIterator[Fleet]:
    from autoscaler.fleets.kubernetes.fleet import running_fleet
    from headrace_core.kube.client import connect

    async with connect(context) as api, running_fleet(api, group) as fleet:
        yield fleet


async def run_autoscaler(
    opening: AbstractAsyncContextManager[Fleet],
    listener: socket.socket,
    stop: asyncio.Event,
    log_folder: Path | None,
) -> None:
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector) as session, opening as fleet:
        controller = ControlLoop(fleet, LoadReader(session))
        recorder = Recorder(controller, fleet, session)
        async with (
            serving(admin_app(controller, recorder, log_folder), listener, drain_s=1),
            asyncio.TaskGroup() as tasks,
        ):
            loops = [tasks.create_task(part.run()) for part in (controller, recorder)]
            await stop.wait()
            for loop in loops:
                loop.cancel()
            controller.board.release()
