"""A user's own OpenAI-compatible server, in another container of the same pod."""

import asyncio
from contextlib import suppress
from pathlib import Path

import aiohttp
import orjson

from serve.api.errors import ApiError
from serve.api.paths import KSERVE_PREFIX
from serve.api.request_context import RequestContext
from serve.engines.engine import Activity, EngineSettings
from serve.protocol import REFUSED_HEADER
from serve.upstream import UpstreamDisconnected, UpstreamRefused, relay, upstream_session

_QUICK = aiohttp.ClientTimeout(total=5)


class ExternalEngine:
    name = "external"
    reads_model = False  # only the user's server knows what it can load
    capacity = 256  # as for vLLM, which it most often is
    chat = True

    def __init__(self, settings: EngineSettings, url: str, needs_weights: bool) -> None:
        self.needs_weights = needs_weights
        self.notes: list[str] = []
        self.capacity = settings.max_concurrency or self.capacity
        self._served_name, self._url = settings.served_name, url.rstrip("/")
        self._session = upstream_session()
        self._models: list[str] = []
        self.adapters: tuple[str, ...] = ()
        self._answers = 0

    async def prepare(self) -> None:
        pass

    def require_fit(self, weight_bytes: int) -> None:
        pass

    async def load(self, folder: Path) -> None:
        while True:
            for prefix in ("", KSERVE_PREFIX):
                if await self._list_models(self._url + prefix):
                    self._url += prefix
                    return
            await asyncio.sleep(0.5)

    async def respond(self, ctx: RequestContext) -> None:
        fields = ctx.json()
        # Such a server often names its model after the folder that it was loaded from.
        if fields.get("model") == self._served_name not in self._models:
            ctx.body = orjson.dumps(fields | {"model": self._models[0]})
        try:
            await relay(self._session, self._url, ctx)
        except UpstreamRefused:
            raise ApiError(503, "The server is down.", headers={REFUSED_HEADER: "down"}) from None
        except UpstreamDisconnected:
            raise ApiError(502, "The server stopped before it had answered.") from None

    async def activity(self) -> Activity:
        """Its work cannot be seen from here, so answering at all is what counts as progress."""
        self._answers += await self._list_models(self._url)
        return Activity(busy=True, progress=self._answers)

    async def metrics(self) -> bytes:
        return b""

    async def stop(self) -> None:
        await self._session.close()

    async def _list_models(self, url: str) -> bool:
        with suppress(aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError):
            async with self._session.get(f"{url}/v1/models", timeout=_QUICK) as response:
                listed = [str(model["id"]) for model in orjson.loads(await response.read())["data"]]
            self._models = listed or self._models
            self.adapters = tuple(self._models[1:])  # vLLM lists the model itself first
            return bool(listed)
        return False
