"""`headrace up`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from headrace.cli.options import AdminPort, EngineChoice, EngineOption, Host, MaxQueue, Port


def up(
    files: Annotated[
        list[Path] | None,
        Argument(
            metavar="[FILE...]",
            help="Manifests, folders of them, or - for standard input. Default: a small model.",
        ),
    ] = None,
    host: Host = "127.0.0.1",
    port: Port = 8080,
    admin_port: AdminPort = 8081,
    engine: EngineOption = EngineChoice.auto,
    max_queue: MaxQueue = 1000,
    spares: Annotated[
        int, Option(min=0, help="How many services may keep a replica's imports done in advance.")
    ] = 2,
) -> None:
    """Serve manifests on this machine, scale them, and follow edits to them."""
    from headrace.local.up import run_locally
    from manifests.read import EXAMPLE

    run_locally(files or [EXAMPLE], host, port, admin_port, engine.value, max_queue, spares)
