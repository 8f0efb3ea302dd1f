"""The replica process."""

import asyncio
import socket

from serve.replica.app import replica_app
from serve.replica.replica import Replica
from serve.server import serving

# Long enough for a once-a-second reader of /status to learn the cause.
_FAILED_LINGER_S = 1.5


async def run_replica(replica: Replica, listener: socket.socket, stop: asyncio.Event) -> None:
    async with serving(replica_app(replica), listener, drain_s=1):
        try:
            await replica.live(stop)
        except Exception:
            await asyncio.sleep(_FAILED_LINGER_S)
            raise
