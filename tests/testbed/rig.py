"""Runs a real gateway between scripted replicas and a scripted autoscaler.

They talk over real sockets, on one event loop whose clock only the test moves: see `VirtualClock`.
"""

import asyncio
import math
import socket
import time
from contextlib import AsyncExitStack, asynccontextmanager

import httpx
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from autoscaler.routes import RoutePublisher
from serve.gateway.failover import RETRY_DELAY_S
from serve.gateway.run import POLL_RETRY_DELAY_S, run_gateway
from serve.protocol import ENGINE_HEALTH_PATH, Endpoint, LoadReport, Route
from serve.server import listen, url_of
from tests.testbed.clock import (
    DEADLINE_S,
    VirtualClock,
    deadline,
    real_pause,
    wait_until_true,
)

COMPLETION = {"model": "demo", "prompt": "hello"}
MEMORY_LIMIT_BYTES = 256 << 20


class _Client(httpx.AsyncClient):
    """An HTTP client with a deadline in real time, since httpx's timeouts use the loop's clock."""

    async def send(self, request, **options):
        async with deadline(f"the response to {request.method} {request.url.path}"):
            return await super().send(request, **options)


class Rig:
    """A gateway whose queues hold two requests, with a client and the means to give it routes."""

    def __init__(self, outer_stack):
        self._outer_stack = outer_stack
        self.stack = AsyncExitStack()  # for servers and connections that last as long as the rig
        self.stop = asyncio.Event()  # stands for SIGTERM
        self._publisher = RoutePublisher()
        self._version_in_use = ""
        self._autoscaler_is_down = False
        self._servers = {}  # by port
        self._crashed = set()  # their ports

    async def start(self):
        self.clock = self._outer_stack.enter_context(VirtualClock())
        self._outer_stack.enter_context(self.clock.skipping(RETRY_DELAY_S))
        self._outer_stack.push_async_callback(self._close)
        autoscaler_url = await self._serve(self._answer_poll)
        public, admin = listen("127.0.0.1", 0), listen("127.0.0.1", 0)
        for listener in (public, admin):  # as uvloop does; without it, responses wait 40 ms
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url, self.admin_url = url_of(public), url_of(admin)
        gateway = asyncio.create_task(
            run_gateway(
                public,
                admin,
                self.stop,
                autoscaler_url=autoscaler_url,
                token="t",
                max_waiting=2,
                memory_limit_bytes=MEMORY_LIMIT_BYTES,
            )
        )

        async def stop_gateway():
            self.stop.set()
            await gateway

        self.stack.push_async_callback(stop_gateway)
        client = _Client(base_url=self.url, timeout=None, verify=False, trust_env=False)
        self.http = await self.stack.enter_async_context(client)

    async def endpoint(self, handler, health=None, **fields):
        """Starts a replica that answers with `handler`, which may instead be a server's URL."""
        url = await self._serve(handler, health) if callable(handler) else handler
        return Endpoint(**{"id": url, "url": url, "revision": "r", "capacity": 9} | fields)

    async def route(self, *replicas, name="demo", **fields):
        """Returns a service's route. Each replica is a handler, a URL or an `Endpoint`."""
        endpoints = [
            replica if isinstance(replica, Endpoint) else await self.endpoint(replica)
            for replica in replicas
        ]
        names = {"namespace": "default", "name": name, "served_name": name}
        return Route(endpoints=endpoints, token="secret", **names | {"revisions": ["r"]} | fields)

    async def publish(self, *routes):
        """Publishes a route table, and waits until the gateway uses it."""
        self._publisher.publish(routes)
        version = self._publisher.table.version
        with self.clock.skipping(POLL_RETRY_DELAY_S):  # a jump may have timed its poll out
            await wait_until_true(
                lambda: self._version_in_use == version, "the gateway to take the new routes"
            )

    async def route_to(self, *replicas, **fields):
        """Publishes the one service `demo`, with these replicas."""
        await self.publish(await self.route(*replicas, **fields))

    async def fail_autoscaler(self):
        """Makes every poll for routes fail, and waits until the gateway has noticed."""
        self._autoscaler_is_down = True
        self._publisher.wake_waiters()
        await self.clock.wait_for_timer(POLL_RETRY_DELAY_S)

    async def kill(self, request):
        """A replica's handler that ends it as a signal would: it drops its connections silently."""
        server = self._servers[request.url.port]
        for site in list(server.runner.sites):
            await site.stop()
        for connection in server.runner.server.connections:
            if connection.transport:
                connection.transport.abort()
        return web.Response()

    async def crash(self, request):
        """A replica's handler that kills its engine, which the replica then reports."""
        self._crashed.add(request.url.port)
        return web.json_response({"error": {"message": "vLLM stopped"}}, status=502)

    def ask(self, headers=None, path="/v1/completions", **fields):
        """Sends a completion request, and returns the task that gives its response."""
        return asyncio.create_task(self.http.post(path, json=COMPLETION | fields, headers=headers))

    @asynccontextmanager
    async def stream(self):
        """Asks for a stream, and yields an iterator over its lines that are not blank."""
        body = COMPLETION | {"stream": True}
        async with (
            deadline("the lines of a stream"),
            self.http.stream("POST", "/v1/completions", json=body) as response,
        ):
            yield (line async for line in response.aiter_lines() if line)

    async def connect(self):
        """Opens a plain TCP connection to the gateway, and returns its reader and writer."""
        async with deadline("a connection to the gateway"):
            reader, writer = await asyncio.open_connection("127.0.0.1", self.http.base_url.port)
        self.stack.callback(writer.close)
        return reader, writer

    async def admin_get(self, path):
        # A connection that was kept could be closing for idleness, after a jump of the clock.
        response = await self.http.get(self.admin_url + path, headers={"connection": "close"})
        return response.raise_for_status()

    async def load(self):
        """Returns the `LoadCounters` of the service `demo`."""
        response = await self.admin_get("/load")
        return LoadReport.from_json(response.content).services["default/demo"]

    async def until(self, **expected):
        """Waits until these fields of `demo`'s load have these values."""
        deadline_s = time.monotonic() + DEADLINE_S
        while not expected.items() <= (load := await self.load())._asdict().items():
            assert time.monotonic() < deadline_s, f"waited for {expected}; last: {load}"
            await real_pause()

    async def _answer_poll(self, request):
        assert request.headers["authorization"] == "Bearer t"
        if self._autoscaler_is_down:
            return await die(request)
        self._version_in_use = request.query["after"]
        table = await self._publisher.wait_for_change(request.query["after"], math.inf)
        return web.Response(text=table.model_dump_json()) if table else web.Response(status=204)

    async def _serve(self, handler, health=None):
        app = web.Application(client_max_size=64 << 20)
        app.router.add_get("/health", health or _healthy)
        app.router.add_get(ENGINE_HEALTH_PATH, self._engine_health)
        app.router.add_route("*", "/{path:.*}", handler)
        server = await self.stack.enter_async_context(Server(app))
        self._servers[server.port] = server
        return str(server.make_url(""))

    async def _engine_health(self, request):
        return web.Response(status=503 if request.url.port in self._crashed else 200)

    async def _close(self):
        async with deadline("the gateway and its replicas to stop"):
            with self.clock.fast_forward():
                await self.stack.aclose()


async def _healthy(request):
    return web.Response()


async def echo(request):
    """Answers with the body and the headers that the replica got."""
    return web.json_response({"body": await request.json(), "headers": dict(request.headers)})


async def die(request):
    """Drops the connection without answering."""
    request.transport.abort()
    return web.Response()


async def begin_stream(request, data, headers=None):
    """Starts an event stream with these bytes, and returns it for more to be written."""
    response = web.StreamResponse(headers={"content-type": "text/event-stream", **(headers or {})})
    await response.prepare(request)
    await response.write(data)
    return response
