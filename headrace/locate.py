"""Finds the Headrace that `status` and `chat` should talk to."""

import socket
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager

from headrace.terminal import err
from headrace_core.text import strip_controls


@contextmanager
def located(url: str | None, context: str | None, component: str, port: int) -> Iterator[str]:
    """`url` if given; else this machine's `port` if it listens; else the kubeconfig's cluster."""
    if not means_cluster(url, context, port):
        yield url or f"http://127.0.0.1:{port}"
        return
    import asyncio
    import threading

    from headrace.install import ready_system_pod
    from headrace_core.kube.client import connect
    from headrace_core.kube.port_forward import port_forward

    async def open_tunnel() -> str:
        api = await stack.enter_async_context(connect(context))
        if not context:
            err.print(strip_controls(f"Using the cluster {api.context}."), style="dim")
        pod = await ready_system_pod(api, component)
        return await stack.enter_async_context(port_forward(api, pod, port))

    loop, stack = asyncio.new_event_loop(), AsyncExitStack()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield asyncio.run_coroutine_threadsafe(open_tunnel(), loop).result()
    finally:
        asyncio.run_coroutine_threadsafe(stack.aclose(), loop).result()


def means_cluster(url: str | None, context: str | None, port: int) -> bool:
    if url or (not context and listens(port)):
        return False
    from headrace_core.kube.client import has_kubeconfig

    return bool(context) or has_kubeconfig()


def listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
