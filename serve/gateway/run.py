"""The gateway process."""

import asyncio
import logging
import socket
import time

import aiohttp
from pydantic import ValidationError

from serve.gateway.app import admin_app, public_app
from serve.gateway.connection import ClientConnection
from serve.gateway.health_check import HealthChecker
from serve.gateway.proxy import Proxy
from serve.gateway.router import Router
from serve.protocol import RouteTable
from serve.server import serving
from serve.upstream import upstream_session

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
    router = Router(max_waiting)
    async with upstream_session() as session, asyncio.TaskGroup() as tasks:
        health_checker = HealthChecker(session)
        app = public_app(router, Proxy(router, session, health_checker))
        chores = [
            tasks.create_task(health_checker.run()),
            tasks.create_task(_follow_routes(router, session, autoscaler_url, token)),
            tasks.create_task(_dispatch_regularly(router)),
        ]
        # The admin port closes last, so the autoscaler sees the load of a draining gateway.
        async with (
            serving(admin_app(router), admin),
            serving(app, public, linger_s=linger_s, connection=ClientConnection),
        ):
            await stop.wait()
        for chore in chores:
            chore.cancel()


async def _follow_routes(
    router: Router, session: aiohttp.ClientSession, url: str, token: str
) -> None:
    in_touch = True
    while True:
        try:
            async with session.get(
                f"{url}/routes",
                params={"after": router.version},
                headers={"authorization": f"Bearer {token}"},
                timeout=_POLL_TIMEOUT,
                raise_for_status=True,
            ) as response:
                if response.status == 200:
                    table = RouteTable.model_validate_json(await response.read())
                    router.update(table, time.monotonic())
            in_touch = True
        except (aiohttp.ClientError, TimeoutError, ValidationError) as error:
            if in_touch:
                cause = getattr(error, "message", None) or type(error).__name__
                log.warning("no routes from %s (%s); serving from the last table", url, cause)
            in_touch = False
            await asyncio.sleep(0.25)


async def _dispatch_regularly(router: Router) -> None:
    while True:
        await asyncio.sleep(_DISPATCH_S)
        for queue in router.queues.values():
            if queue.waiting:
                queue.dispatch(time.monotonic())
