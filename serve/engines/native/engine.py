"""An engine made of a `LanguageModel` and the batching loop."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from prometheus_client import generate_latest

from headrace_core.errors import BadInput, HeadraceError
from manifests.parse.adapters import ADAPTERS_FLAG, adapter_paths
from manifests.parse.flags import flag_value, split_flags
from serve.api.errors import ApiError, model_not_found
from serve.api.paths import CHAT, COMPLETIONS
from serve.api.request_context import EVENT_STREAM, RequestContext
from serve.engines.engine import Activity, EngineSettings, take_delivered
from serve.engines.native.answer import Answer
from serve.engines.native.batcher import Batcher
from serve.engines.native.metrics import TokenMetrics
from serve.engines.native.model import LanguageModel
from serve.engines.native.prompts import build_sequences, extend_sequence
from serve.engines.native.request import needs_vllm, read_request
from serve.protocol import RESUMABLE_HEADER, resumable_after


class NativeEngine(ABC):
    name: str
    needs_weights: bool
    reads_model = True
    flags: Collection[str]

    def __init__(self, settings: EngineSettings) -> None:
        self.settings = settings
        self.capacity, self.chat = 1, True
        # One manifest runs everywhere, so flags for vLLM are expected here.
        unknown = [f"--{f.name}" for f in split_flags(settings.args) if f.name not in self.flags]
        self.notes = [f"the {self.name} engine ignores {', '.join(unknown)}"] if unknown else []
        self.adapters = tuple(adapter_paths(settings.args)) if ADAPTERS_FLAG in self.flags else ()
        self._metrics = TokenMetrics()
        self._thread = ThreadPoolExecutor(1, "model")
        self._loop: asyncio.Task[None] | None = None

    @abstractmethod
    def build_model(self, folder: Path) -> LanguageModel:
        """Runs on the model's thread."""

    def count_flag(self, name: str) -> int | None:
        if (text := flag_value(self.settings.args, name)) in (None, "auto", "-1"):
            return None
        scale = {"k": 1000, "K": 1024}.get(text[-1:], 1)  # as vLLM reads them
        digits = text[:-1] if scale > 1 else text
        if not digits.isdecimal() or not int(digits):
            raise BadInput(f"--{name} must be a whole number above 0, not {text!r}")
        return int(digits) * scale

    async def load(self, folder: Path) -> None:
        loop = asyncio.get_running_loop()
        self._model = await loop.run_in_executor(self._thread, self.build_model, folder)
        self.capacity, self.chat = self._model.limits.sequences, self._model.chat
        self._batcher = Batcher(self._model, self._thread, self._metrics)
        self._loop = asyncio.create_task(self._batcher.run())

    async def respond(self, ctx: RequestContext) -> None:
        if ctx.path not in (CHAT, COMPLETIONS):
            raise needs_vllm(ctx.path)
        fields = ctx.json()
        delivered = take_delivered(ctx, fields)
        request = read_request(fields, chat=ctx.path == CHAT)
        served_name = request.model or self.settings.served_name
        if served_name not in (self.settings.served_name, *self.adapters):
            raise model_not_found(served_name)
        sequences = await asyncio.to_thread(build_sequences, request, self._model)
        answer = Answer(request, sequences, self._model, served_name, f"headrace-{self.name}")
        headers = []
        if RESUMABLE_HEADER in ctx.headers and len(sequences) == 1:
            if delivered:
                extend_sequence(sequences[0], delivered.token_ids, self._model)
            answer.make_resumable(delivered)
            headers.append(resumable_after(sequences[0].generated))
        with self._batcher.generating(sequences) as pieces:
            while answer.unfinished:
                if isinstance(piece := await pieces.get(), ApiError):
                    raise piece
                answer.add(piece)
                if request.stream and (events := answer.events(piece)):
                    if not ctx.status:
                        await ctx.start_response(200, EVENT_STREAM, headers)
                    send = ctx.write if answer.unfinished else ctx.end
                    await send(events)
        if not request.stream:
            await ctx.send_response(200, answer.whole())

    async def activity(self) -> Activity:
        if self._loop and self._loop.done():
            raise HeadraceError(f"the batching loop stopped: {self._loop.exception()!r}")
        batcher = self._batcher
        return Activity(batcher.busy, batcher.steps, batcher.waiting, batcher.waiting > 0)

    async def metrics(self) -> bytes:
        return generate_latest(self._metrics.registry)

    async def stop(self) -> None:
        if self._loop:
            self._loop.cancel()
        self._thread.shutdown(wait=False, cancel_futures=True)
