"""A local port that leads to one of Headrace's pods, as `kubectl port-forward` makes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import aiohttp

from headrace_core.kube.client import PODS, KubeClient
from headrace_core.kube.objects import Object

_DATA = b"\0"  # each message starts with its channel's number
_GREETING_BYTES = 2  # and each channel with the port's


@asynccontextmanager
async def port_forward(api: KubeClient, pod: Object, port: int) -> AsyncIterator[str]:
    """Unlike the API server's proxy, this is not stopped by a NetworkPolicy."""
    path = f"{PODS.path_of(pod)}/portforward"

    async def carry(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(aiohttp.ClientError, OSError, asyncio.CancelledError):
            async with api.websocket(path, ports=str(port)) as socket:

                async def upstream() -> None:
                    with suppress(OSError):
                        while data := await reader.read(1 << 15):
                            await socket.send_bytes(_DATA + data)
                    await socket.close()

                sending, skip = asyncio.create_task(upstream()), _GREETING_BYTES
                async for message in socket:
                    if message.type == aiohttp.WSMsgType.BINARY and message.data[:1] == _DATA:
                        writer.write(message.data[1 + skip :])
                        skip = 0
                        await writer.drain()
                sending.cancel()
        writer.close()

    server = await asyncio.start_server(carry, "127.0.0.1", 0)
    try:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        server.close()
