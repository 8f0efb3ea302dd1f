"""Forwards a local port to a pod, as `kubectl port-forward` does."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import aiohttp

from headrace_core.kube.client import PODS, KubeClient
from headrace_core.kube.objects import Object

_DATA_CHANNEL = b"\0"  # each WebSocket message starts with the number of its channel
_PORT_HEADER_BYTES = 2  # each channel starts with the number of the port
_READ_BYTES = 32 * 1024


@asynccontextmanager
async def port_forward(api: KubeClient, pod: Object, port: int) -> AsyncIterator[str]:
    """Yields a loopback URL that leads to a port of the pod.

    Unlike the API server's proxy, this is not stopped by a NetworkPolicy.
    """
    path = f"{PODS.path_of(pod)}/portforward"

    async def forward(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(aiohttp.ClientError, OSError, asyncio.CancelledError):
            async with api.websocket(path, ports=str(port)) as socket:

                async def send_to_pod() -> None:
                    with suppress(OSError):
                        while data := await reader.read(_READ_BYTES):
                            await socket.send_bytes(_DATA_CHANNEL + data)
                    await socket.close()

                sending = asyncio.create_task(send_to_pod())
                header_bytes = _PORT_HEADER_BYTES
                async for message in socket:
                    is_binary = message.type == aiohttp.WSMsgType.BINARY
                    if is_binary and message.data.startswith(_DATA_CHANNEL):
                        writer.write(message.data[1 + header_bytes :])
                        header_bytes = 0
                        await writer.drain()
                sending.cancel()
        writer.close()

    server = await asyncio.start_server(forward, "127.0.0.1", 0)
    try:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        server.close()
