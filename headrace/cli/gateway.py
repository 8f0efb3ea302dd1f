"""Defines `headrace gateway`, which runs one gateway."""

import asyncio
from typing import Annotated

from typer import Option, Typer

from headrace.cli.daemon import require_token, run_until_stopped
from headrace.cli.options import AdminPort, Host, MaxQueue, MemoryLimit, Port, examples
from headrace.local.drain_notice import notify_draining

app = Typer()
_DEFAULT_MEMORY_BYTES = 2 << 30  # as in the pod that `install` makes


@app.command(
    rich_help_panel="Single processes",
    epilog=examples("headrace gateway --autoscaler-url http://127.0.0.1:8081"),
)
def gateway(
    autoscaler_url: Annotated[
        str, Option(help="Where routes come from.")
    ] = "http://127.0.0.1:8081",
    host: Host = "127.0.0.1",
    port: Port = 8080,
    admin_port: AdminPort = 8082,
    max_queue: MaxQueue = 1000,
    gateway_memory: MemoryLimit = None,
    linger: Annotated[int, Option(min=0, help="Seconds to keep accepting after SIGTERM.")] = 0,
) -> None:
    """Run a gateway. It needs the autoscaler's token in HEADRACE_TOKEN."""

    async def main(stop: asyncio.Event) -> None:
        from serve.gateway.run import run_gateway
        from serve.memory import container_limit_bytes
        from serve.server import listen

        stopping = asyncio.create_task(stop.wait())
        stopping.add_done_callback(lambda _: notify_draining())
        await run_gateway(
            token=require_token(),
            public=listen(host, port),
            admin=listen(host, admin_port, "--admin-port"),
            stop=stop,
            autoscaler_url=autoscaler_url.rstrip("/"),
            max_waiting=max_queue,
            memory_limit_bytes=gateway_memory or container_limit_bytes() or _DEFAULT_MEMORY_BYTES,
            linger_s=linger,
        )

    run_until_stopped(main)
