"""Defines `headrace autoscaler`, which runs the autoscaler of a cluster or of `up`."""

import asyncio
from pathlib import Path
from typing import Annotated

from typer import Option, Typer

from headrace.cli.daemon import require_token, run_until_stopped
from headrace.cli.options import Context, EngineChoice, GroupChoice, Host, Port, examples
from headrace.local.notices import start_heartbeat

app = Typer()


@app.command(
    rich_help_panel="Single processes", epilog=examples("headrace autoscaler --context staging")
)
def autoscaler(
    host: Host = "127.0.0.1",
    port: Port = 8081,
    group: Annotated[GroupChoice, Option(help="The API group to serve.")] = GroupChoice.kserve,
    context: Context = None,
    # `up` passes the hidden options, to have replicas run as processes of this machine.
    run_dir: Annotated[Path | None, Option(hidden=True)] = None,
    engine: Annotated[EngineChoice, Option(hidden=True)] = EngineChoice.auto,
    spares: Annotated[int, Option(hidden=True)] = 0,
    gpus: Annotated[int | None, Option(hidden=True)] = None,
) -> None:
    """Run a cluster's autoscaler."""

    async def main(stop: asyncio.Event) -> None:
        from headrace.autoscaler_process import kube_fleet, local_fleet, run_autoscaler
        from serve.server import listen

        start_heartbeat()
        if run_dir:
            fleet = local_fleet(run_dir, engine.value, spares, gpus, require_token())
        else:
            fleet = kube_fleet(group.value, context)
        await run_autoscaler(fleet, listen(host, port), stop, run_dir)

    run_until_stopped(main)
