"""A real gateway between scripted replicas and a scripted autoscaler, on real sockets."""

import asyncio

import httpx
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from autoscaler.routes import RoutePublisher
from serve.gateway.run import run_gateway
from serve.protocol import Endpoint, LoadReport, Route
from serve.server import listen, url_of

ASK = {"model": "demo", "prompt": "hello"}


class Rig:
    def __init__(self, stack):
        self.stack, self.board = stack, RoutePublisher()
        self.version_in_use = ""

    async def start(self):
        async def routes(request):
            assert request.headers["authorization"] == "Bearer t"
            self.version_in_use = request.query["after"]
            table = await self.board.wait_for_change(request.query["after"], 0.1)
            return web.Response(text=table.model_dump_json()) if table else web.Response(status=204)

        self.autoscaler = await self.server(routes)
        public, admin = listen("127.0.0.1", 0), listen("127.0.0.1", 0)
        self.stop = stop = asyncio.Event()
        self.url, self.admin_url = url_of(public), url_of(admin)
        settings = {"autoscaler_url": str(self.autoscaler.make_url("")), "token": "t"}
        gateway = asyncio.create_task(run_gateway(public, admin, stop, max_waiting=2, **settings))
        self.stack.push_async_callback(asyncio.wait_for, gateway, 60)
        self.stack.callback(stop.set)
        client = httpx.AsyncClient(base_url=self.url, timeout=60, verify=False)
        self.http = await self.stack.enter_async_context(client)

    async def server(self, handler, health=None):
        app = web.Application()
        app.router.add_get("/health", health or _healthy)
        app.router.add_route("*", "/{path:.*}", handler)
        return await self.stack.enter_async_context(Server(app))

    async def endpoint(self, handler, health=None, **fields):
        url = handler
        if callable(handler):
            url = str((await self.server(handler, health)).make_url(""))
        return Endpoint(**{"id": url, "url": url, "revision": "r", "capacity": 9} | fields)

    async def route(self, *replicas, name="demo", **fields):
        """Each replica is a handler, a URL or an `Endpoint`."""
        endpoints = [r if isinstance(r, Endpoint) else await self.endpoint(r) for r in replicas]
        names = {"namespace": "default", "name": name, "served_name": name}
        return Route(endpoints=endpoints, token="secret", **names, **{"revisions": ["r"]} | fields)

    async def publish(self, *routes):
        self.board.publish(routes)
        while self.version_in_use != self.board.table.version:
            await asyncio.sleep(0.005)

    async def route_to(self, *replicas, **fields):
        await self.publish(await self.route(*replicas, **fields))

    def ask(self, headers=None, path="/v1/completions", **fields):
        return asyncio.create_task(self.http.post(path, json=ASK | fields, headers=headers))

    async def until(self, **expected):
        while True:
            text = (await self.http.get(f"{self.admin_url}/metrics?only=load")).text
            if (
                expected.items()
                <= LoadReport.from_text(text).services["default/demo"]._asdict().items()
            ):
                return text
            await asyncio.sleep(0.01)


async def _healthy(request):
    return web.Response()


async def echo(request):
    return web.json_response({"body": await request.json(), "headers": dict(request.headers)})


async def die(request):
    request.transport.abort()
    return web.Response()


async def begin_stream(request, data, headers=None):
    response = web.StreamResponse(headers={"content-type": "text/event-stream", **(headers or {})})
    await response.prepare(request)
    await response.write(data)
    return response
