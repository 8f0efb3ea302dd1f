"""The replica process."""

import asyncio
import socket

from serve.engines.engine import Engine
from serve.replica.app import replica_app
from serve.replica.replica import Replica, ReplicaSettings
from serve.server import serving

# Long enough for a once-a-second reader of /status to learn the cause.
_FAILED_LINGER_S = 1.5


async def run_replica(
    engine: Engine, settings: ReplicaSettings, listener: socket.socket, stop: asyncio.Event
) -> None:
    replica = Replica(engine, settings)
    async with serving(replica_app(replica), listener, drain_s=1):
        try:
            await replica.live(stop)
        except Exception:
            await asyncio.sleep(_FAILED_LINGER_S)
            raise
