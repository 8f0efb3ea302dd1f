"""Stands in for `vllm serve`, and exits in the prefill of the prompt `poison`."""

import asyncio
import os
import sys
from pathlib import Path

from aiohttp import web


async def complete(request):
    fields = await request.json()
    if fields["prompt"] == "poison":
        with Path(os.environ["DEATHS_FILE"]).open("a") as deaths:
            deaths.write("died\n")
        os._exit(1)
    await asyncio.sleep(0.5)  # so that a death finds requests on every replica
    return web.json_response({"choices": [{"text": fields["prompt"]}]})


async def models(request):
    return web.json_response({"data": [{"id": "demo", "max_model_len": 1000}]})


async def healthy(request):
    return web.Response()


app = web.Application()
app.add_routes([web.post("/v1/completions", complete), web.get("/v1/models", models)])
app.add_routes([web.get("/health", healthy), web.get("/metrics", healthy)])
web.run_app(app, path=sys.argv[sys.argv.index("--uds") + 1], print=None)
