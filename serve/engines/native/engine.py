"""Routes each request to the batching loop, the embedding model or the tokenizer."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from prometheus_client import generate_latest

from headrace_core.errors import BadInput, HeadraceError
from manifests.parse.adapters import ADAPTERS_FLAG, adapter_paths
from manifests.parse.command_line import flag_value, split_flags
from serve.api.errors import ApiError, model_not_found
from serve.api.json_body import JsonBody
from serve.api.paths import (
    CHAT,
    COMPLETIONS,
    COUNT_TOKENS,
    DETOKENIZE,
    EMBEDDINGS,
    MESSAGES,
    TOKENIZE,
)
from serve.api.request_context import EVENT_STREAM, Header, RequestContext
from serve.engines.engine import EngineSettings, EngineStats, pop_delivered
from serve.engines.native import tokenize
from serve.engines.native.anthropic_request import MessagesRequest, TokenCountRequest
from serve.engines.native.anthropic_response import MessageBuilder
from serve.engines.native.batcher import Batcher, TokenMetrics
from serve.engines.native.embeddings import Embedder, EmbeddingRequest
from serve.engines.native.model import EmbeddingModel, LanguageModel, TextModel
from serve.engines.native.request import ChatRequest, CompletionRequest
from serve.engines.native.response import ResponseBuilder
from serve.engines.native.schedule import Sequence
from serve.engines.native.sequences import build_sequences, resume_sequence
from serve.engines.native.validation import RequestBody
from serve.engines.timings import Stopwatch, TimingLog, queued_s
from serve.protocol import RESUMABLE_HEADER, resumable_after

Request = TypeVar("Request", bound=RequestBody)
# These have their effect whatever the engine does. The gateway applies those for CORS.
_ALWAYS_HONORED_FLAGS = (
    "allowed-origins",
    "allowed-methods",
    "allowed-headers",
    "allow-credentials",
    "enable-prompt-tokens-details",
)


class NativeEngine(ABC):
    """Implements `Engine` in this process. A subclass supplies the model."""

    name: str
    needs_weights: bool
    needs_hf_model = True
    supported_flags: Collection[str]

    def __init__(self, settings: EngineSettings) -> None:
        self.settings = settings
        self.capacity = 1
        self.chat = True
        self.context_tokens = self.kv_cache_tokens = 0
        self.timings = TimingLog()
        self.notes: list[str] = []
        # One manifest runs everywhere, so flags that only vLLM knows are no error here.
        flag_names = [flag.name for flag in split_flags(settings.args)]
        honored = (*self.supported_flags, *_ALWAYS_HONORED_FLAGS)
        if ignored := [f"--{name}" for name in flag_names if name not in honored]:
            self.notes.append(f"the {self.name} engine ignores {', '.join(ignored)}")
        self.adapters: tuple[str, ...] = ()
        if ADAPTERS_FLAG in self.supported_flags:
            self.adapters = tuple(adapter_paths(settings.args))
        self._metrics = TokenMetrics()
        self._executor = ThreadPoolExecutor(1, "model")
        self._batcher: Batcher | None = None
        self._batcher_task: asyncio.Task[None] | None = None
        self._embedder: Embedder | None = None

    @abstractmethod
    def build_model(self, folder: Path) -> TextModel:
        """Loads the model. It is called on the thread that later runs the steps."""

    def require_loadable(self, model_path: str, missing_tokenizer: str) -> None:
        if missing_tokenizer:
            raise BadInput(missing_tokenizer)

    def int_flag(self, name: str) -> int | None:
        """Parses a flag that holds a positive count. Returns None if it is absent or automatic."""
        text = flag_value(self.settings.args, name)
        if text is None or text in ("auto", "-1"):
            return None
        scale = {"k": 1000, "K": 1024}.get(text[-1:], 1)  # as vLLM reads them
        digits = text[:-1] if scale > 1 else text
        if not digits.isdecimal() or int(digits) == 0:
            raise BadInput(f"--{name} must be a whole number above 0, not {text!r}")
        return int(digits) * scale

    async def load(self, folder: Path) -> None:
        loop = asyncio.get_running_loop()
        self._model = await loop.run_in_executor(self._executor, self.build_model, folder)
        self.capacity = self._model.limits.max_sequences
        self.chat, self.context_tokens = self._model.chat, self._model.context_tokens
        self.kv_cache_tokens = self._model.limits.kv_cache_tokens
        if isinstance(self._model, EmbeddingModel):
            self._embedder = Embedder(self._model, self._executor, self._metrics)
        if isinstance(self._model, LanguageModel):
            self._batcher = Batcher(self._model, self._executor, self._metrics, self.timings)
            self._batcher_task = asyncio.create_task(self._batcher.run())

    async def respond(self, ctx: RequestContext) -> None:
        if ctx.path in (CHAT, COMPLETIONS):
            await self._respond_with_completion(ctx)
        elif ctx.path == MESSAGES:
            await self._respond_with_message(ctx)
        elif ctx.path == EMBEDDINGS:
            await self._respond_with_embeddings(ctx)
        elif ctx.path in (TOKENIZE, DETOKENIZE, COUNT_TOKENS):
            await ctx.send_response(200, await self._run_tokenizer(ctx))
        else:
            message = (
                f"The {self.name} engine does not answer {ctx.path}; "
                "serve the model with the vllm engine."
            )
            raise ApiError(400, message, param=ctx.path, code="unsupported_parameter")

    async def _read(self, ctx: RequestContext, body: JsonBody, schema: type[Request]) -> Request:
        """Validates a request, and the name of its model."""
        request = await schema.parse(body)
        # The body is not needed again, and the request may run for minutes.
        body.raw.clear()
        ctx.body = b""
        if self._served_name(request) not in (self.settings.served_name, *self.adapters):
            raise model_not_found(self._served_name(request))
        return request

    def _served_name(self, request: RequestBody) -> str:
        return request.model or self.settings.served_name

    async def _run_tokenizer(self, ctx: RequestContext) -> bytes:
        body = await JsonBody.parse(ctx.body)
        if ctx.path == COUNT_TOKENS:
            messages = await self._read(ctx, body, TokenCountRequest)
            return await asyncio.to_thread(tokenize.count_tokens, messages, self._model)
        if ctx.path == DETOKENIZE:
            tokens = await self._read(ctx, body, tokenize.DetokenizeRequest)
            return await asyncio.to_thread(tokenize.detokenize, tokens, self._model)
        if "messages" in body:
            chat = await self._read(ctx, body, tokenize.TokenizeChatRequest)
            return await asyncio.to_thread(tokenize.tokenize, chat, self._model)
        text = await self._read(ctx, body, tokenize.TokenizeTextRequest)
        return await asyncio.to_thread(tokenize.tokenize, text, self._model)

    async def _respond_with_embeddings(self, ctx: RequestContext) -> None:
        if not self._embedder:
            raise _wrong_task(
                "This model is served to generate text. For its embeddings, serve it with "
                "--task=embed, on the transformers or the vllm engine."
            )
        request = await self._read(ctx, await JsonBody.parse(ctx.body), EmbeddingRequest)
        await self._embedder.respond(ctx, request, self._served_name(request))

    def _require_batcher(self) -> Batcher:
        if not self._batcher:
            raise _wrong_task(f"This is an embedding model; use {EMBEDDINGS}.")
        return self._batcher

    async def _respond_with_message(self, ctx: RequestContext) -> None:
        model = self._require_batcher().model
        request = await self._read(ctx, await JsonBody.parse(ctx.body), MessagesRequest)
        arrived_s = time.monotonic()
        sequences = await asyncio.to_thread(lambda: build_sequences(request.to_chat(), model))
        response = MessageBuilder(sequences[0], self._served_name(request))
        await self._generate(ctx, sequences, response, request.stream, [], arrived_s)

    async def _respond_with_completion(self, ctx: RequestContext) -> None:
        model = self._require_batcher().model
        body = await JsonBody.parse(ctx.body)
        delivered = pop_delivered(ctx, body)
        request: ChatRequest | CompletionRequest
        if ctx.path == CHAT:
            request = await self._read(ctx, body, ChatRequest)
        else:
            request = await self._read(ctx, body, CompletionRequest)
        arrived_s = time.monotonic()
        sequences = await asyncio.to_thread(build_sequences, request, model)
        served_name, fingerprint = self._served_name(request), f"headrace-{self.name}"
        response = ResponseBuilder(request, sequences, model, served_name, fingerprint)
        headers = []
        # A gateway resumes only text, and a tool parser holds some of it back.
        if RESUMABLE_HEADER in ctx.headers and len(sequences) == 1 and not sequences[0].tool_parser:
            if delivered:
                resume_sequence(sequences[0], delivered.token_ids, model)
            response.make_resumable(delivered)
            headers.append(resumable_after(sequences[0].num_output_tokens))
        await self._generate(ctx, sequences, response, request.stream, headers, arrived_s)

    async def _generate(
        self,
        ctx: RequestContext,
        sequences: list[Sequence],
        response: ResponseBuilder | MessageBuilder,
        stream: bool,
        headers: list[Header],
        arrived_s: float,
    ) -> None:
        """Runs the sequences to their end, and sends the response."""
        # The tokenizer's time counts as a wait, since the request was in no batch meanwhile.
        waited_s = queued_s(ctx.headers) + time.monotonic() - arrived_s
        with (
            self._timed(sequences, waited_s) as watch,
            self._require_batcher().generate(sequences) as outputs,
        ):
            while not response.finished:
                output = await outputs.get()
                if isinstance(output, ApiError):
                    raise output
                if watch.first_token_s is None:
                    self.timings.mark_first_token(watch, time.monotonic())
                response.add(output)
                if stream and (events := response.events(output)):
                    if not ctx.status:
                        await ctx.start_response(200, EVENT_STREAM, headers)
                    if response.finished:
                        await ctx.end(events)
                    else:
                        await ctx.write(events)
        if not stream:
            await ctx.send_response(200, response.body())

    @contextmanager
    def _timed(self, sequences: list[Sequence], waited_s: float) -> Iterator[Stopwatch]:
        """Times a request, and reports it if it got a token and is not a resumed stream."""
        is_resumed = sequences[0].num_output_tokens > 0
        watch = self.timings.start(waited_s, time.monotonic())
        try:
            yield watch
        finally:
            timing = self.timings.stop(
                watch,
                time.monotonic(),
                prompt_tokens=sum(sequence.num_prompt_tokens for sequence in sequences),
                cached_tokens=sum(sequence.num_cached_tokens for sequence in sequences),
                output_tokens=max(sequence.num_output_tokens for sequence in sequences),
            )
            if watch.first_token_s is not None and not is_resumed:
                self.timings.report(timing)

    async def stats(self) -> EngineStats:
        if self._batcher_task and self._batcher_task.done():
            raise HeadraceError(f"the batching loop stopped: {self._batcher_task.exception()!r}")
        workers = [worker for worker in (self._batcher, self._embedder) if worker]
        num_waiting = self._batcher.num_waiting if self._batcher else 0
        return EngineStats(
            busy=any(worker.busy for worker in workers),
            progress=sum(worker.num_steps for worker in workers),
            waiting=num_waiting,
            saturated=num_waiting > 0,
        )

    async def is_alive(self) -> bool:
        return not self._batcher_task.done() if self._batcher_task else bool(self._embedder)

    async def metrics(self) -> bytes:
        return generate_latest(self._metrics.registry)

    async def stop(self) -> None:
        if self._batcher_task:
            self._batcher_task.cancel()
        self._executor.shutdown(wait=False, cancel_futures=True)


def _wrong_task(message: str) -> ApiError:
    return ApiError(400, message, param="model", code="unsupported_parameter")
