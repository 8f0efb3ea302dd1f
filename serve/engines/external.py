"""Proxies to a user's own OpenAI-compatible server, in another container of the same pod."""

import asyncio
from contextlib import suppress
from pathlib import Path

import aiohttp
import orjson

from serve.api.errors import ApiError
from serve.api.paths import KSERVE_PREFIX
from serve.api.request_context import RequestContext
from serve.engines.engine import EngineSettings, EngineStats
from serve.protocol import REFUSED_HEADER
from serve.upstream import UpstreamDisconnected, UpstreamRefused, relay, upstream_session

_DEFAULT_CAPACITY = 256  # as for vLLM, which the server most often is
_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=5)
_STARTUP_POLL_S = 0.5


class ExternalEngine:
    """Relays requests to a server that somebody else starts, and probes its /v1/models."""

    name = "external"
    needs_hf_model = False  # only the user's server knows what it can load
    chat = True

    def __init__(self, settings: EngineSettings, url: str, needs_weights: bool) -> None:
        self.needs_weights = needs_weights
        self.notes: list[str] = []
        self.capacity = settings.max_concurrency or _DEFAULT_CAPACITY
        self.adapters: tuple[str, ...] = ()
        self._served_name = settings.served_name
        self._url = url.rstrip("/")
        self._session = upstream_session()
        self._models: list[str] = []
        self._successful_probes = 0

    async def prepare(self) -> None:
        pass

    def require_fit(self, weight_bytes: int) -> None:
        pass

    async def load(self, folder: Path) -> None:
        """Waits until the server lists a model, at its root or under KServe's path prefix."""
        while True:
            for prefix in ("", KSERVE_PREFIX):
                if await self._refresh_models(self._url + prefix):
                    self._url += prefix
                    return
            await asyncio.sleep(_STARTUP_POLL_S)

    async def respond(self, ctx: RequestContext) -> None:
        fields = ctx.json()
        # Such a server often names its model after the folder that it was loaded from.
        if fields.get("model") == self._served_name and self._served_name not in self._models:
            ctx.body = orjson.dumps(fields | {"model": self._models[0]})
        try:
            await relay(self._session, self._url, ctx)
        except UpstreamRefused:
            raise ApiError(503, "The server is down.", headers={REFUSED_HEADER: "down"}) from None
        except UpstreamDisconnected:
            raise ApiError(502, "The server stopped before it had answered.") from None

    async def stats(self) -> EngineStats:
        """Counts each answered probe as progress, since the server's work cannot be seen."""
        if await self._refresh_models(self._url):
            self._successful_probes += 1
        return EngineStats(busy=True, progress=self._successful_probes)

    async def metrics(self) -> bytes:
        return b""

    async def stop(self) -> None:
        await self._session.close()

    async def _refresh_models(self, url: str) -> bool:
        """Reads the server's list of models, and returns whether it has any."""
        with suppress(aiohttp.ClientError, TimeoutError, ValueError, LookupError, TypeError):
            async with self._session.get(f"{url}/v1/models", timeout=_PROBE_TIMEOUT) as response:
                models = [str(model["id"]) for model in orjson.loads(await response.read())["data"]]
            if models:
                self._models = models
                self.adapters = tuple(models[1:])  # vLLM lists the base model first
                return True
        return False
