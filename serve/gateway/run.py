"""The gateway process."""

import asyncio
import logging
import socket
import time

import aiohttp
from pydantic import ValidationError

from serve.gateway.app import admin_app, public_app
from serve.gateway.connection import ClientConnection
from serve.gateway.health_check import Lookout
from serve.gateway.proxy import Proxy
from serve.gateway.router import Directory
from serve.protocol import RouteTable
from serve.server import serving
from serve.upstream import relay_session

log = logging.getLogger(__name__)
_DISPATCH_S = 0.1
# The autoscaler answers a poll within 5 s, so a longer silence means that its node has gone.
_POLL_TIMEOUT = aiohttp.ClientTimeout(total=10, sock_connect=2)


async def run_gateway(
    public: socket.socket,
    admin: socket.socket,
    stop: asyncio.Event,
    *,
    autoscaler_url: str,
    token: str,
    max_waiting: int,
    linger_s: int = 0,
) -> None:
    directory = Directory(max_waiting)
    async with relay_session() as session, asyncio.TaskGroup() as tasks:
        lookout = Lookout(session)
        app = public_app(directory, Proxy(directory, session, lookout))
        chores = [
            tasks.create_task(lookout.run()),
            tasks.create_task(_follow_routes(directory, session, autoscaler_url, token)),
            tasks.create_task(_dispatch_regularly(directory)),
        ]
        # The admin port closes last, so the autoscaler sees the load of a draining gateway.
        async with (
            serving(admin_app(directory), admin),
            serving(app, public, linger_s=linger_s, connection=ClientConnection),
        ):
            await stop.wait()
        for chore in chores:
            chore.cancel()


async def _follow_routes(
    directory: Directory, session: aiohttp.ClientSession, url: str, token: str
) -> None:
    in_touch = True
    while True:
        try:
            async with session.get(
                f"{url}/routes",
                params={"after": directory.version},
                headers={"authorization": f"Bearer {token}"},
                timeout=_POLL_TIMEOUT,
                raise_for_status=True,
            ) as response:
                if response.status == 200:
                    table = RouteTable.model_validate_json(await response.read())
                    directory.update(table, time.monotonic())
            in_touch = True
        except (aiohttp.ClientError, TimeoutError, ValidationError) as error:
            if in_touch:
                cause = getattr(error, "message", None) or type(error).__name__
                log.warning("no routes from %s (%s); serving from the last table", url, cause)
            in_touch = False
            await asyncio.sleep(0.25)


async def _dispatch_regularly(directory: Directory) -> None:
    while True:
        await asyncio.sleep(_DISPATCH_S)
        for queue in directory.queues.values():
            if queue.waiting:
                queue.dispatch(time.monotonic())
