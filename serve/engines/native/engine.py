"""Answers OpenAI requests with a `LanguageModel` under the batching loop."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prometheus_client import generate_latest

from headrace_core.errors import BadInput, HeadraceError
from manifests.parse.adapters import ADAPTERS_FLAG, adapter_paths
from manifests.parse.command_line import flag_value, split_flags
from serve.api.errors import ApiError, context_exceeded, model_not_found, no_chat_template
from serve.api.json_body import JsonBody
from serve.api.paths import CHAT, COMPLETIONS
from serve.api.request_context import EVENT_STREAM, RequestContext
from serve.engines.engine import EngineSettings, EngineStats, pop_delivered
from serve.engines.native.batcher import Batcher, LanguageModel, TokenMetrics
from serve.engines.native.request import ChatRequest, CompletionRequest, needs_vllm, parse_request
from serve.engines.native.response import ResponseBuilder
from serve.engines.native.schedule import SamplingParams, Sequence
from serve.engines.timings import Stopwatch, TimingLog, queued_s
from serve.protocol import RESUMABLE_HEADER, resumable_after

_COMPLETION_DEFAULT_MAX_TOKENS = 16  # OpenAI's
# No vocabulary has longer tokens, so text past this is rejected without tokenizing it.
_MAX_CHARACTERS_PER_TOKEN = 128
# These come from the model's generation_config.json when a request leaves them out.
_PARAMS_WITH_MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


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
        if ignored := [f"--{name}" for name in flag_names if name not in self.supported_flags]:
            self.notes.append(f"the {self.name} engine ignores {', '.join(ignored)}")
        self.adapters: tuple[str, ...] = ()
        if ADAPTERS_FLAG in self.supported_flags:
            self.adapters = tuple(adapter_paths(settings.args))
        self._metrics = TokenMetrics()
        self._executor = ThreadPoolExecutor(1, "model")
        self._batcher_task: asyncio.Task[None] | None = None

    @abstractmethod
    def build_model(self, folder: Path) -> LanguageModel:
        """Loads the model. It is called on the thread that later runs the steps."""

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
        self._batcher = Batcher(self._model, self._executor, self._metrics, self.timings)
        self._batcher_task = asyncio.create_task(self._batcher.run())

    async def respond(self, ctx: RequestContext) -> None:
        if ctx.path not in (CHAT, COMPLETIONS):
            raise needs_vllm(ctx.path)
        body = await JsonBody.parse(ctx.body)
        delivered = pop_delivered(ctx, body)
        request = await parse_request(body, chat=ctx.path == CHAT)
        del body
        ctx.body = b""  # it is not needed again, and the request may run for minutes
        served_name = request.model or self.settings.served_name
        if served_name not in (self.settings.served_name, *self.adapters):
            raise model_not_found(served_name)

        arrived_s = time.monotonic()
        sequences = await asyncio.to_thread(_build_sequences, request, self._model)
        fingerprint = f"headrace-{self.name}"
        response = ResponseBuilder(request, sequences, self._model, served_name, fingerprint)
        headers = []
        if RESUMABLE_HEADER in ctx.headers and len(sequences) == 1:
            if delivered:
                _resume_sequence(sequences[0], delivered.token_ids, self._model)
            response.make_resumable(delivered)
            headers.append(resumable_after(sequences[0].num_output_tokens))

        # The tokenizer's time counts as a wait, since the request was in no batch meanwhile.
        waited_s = queued_s(ctx.headers) + time.monotonic() - arrived_s
        with (
            self._timed(sequences, waited_s) as watch,
            self._batcher.generate(sequences) as outputs,
        ):
            while not response.finished:
                output = await outputs.get()
                if isinstance(output, ApiError):
                    raise output
                if watch.first_token_s is None:
                    self.timings.mark_first_token(watch, time.monotonic())
                response.add(output)
                if request.stream and (events := response.events(output)):
                    if not ctx.status:
                        await ctx.start_response(200, EVENT_STREAM, headers)
                    if response.finished:
                        await ctx.end(events)
                    else:
                        await ctx.write(events)
        if not request.stream:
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
        return EngineStats(
            busy=self._batcher.busy,
            progress=self._batcher.num_steps,
            waiting=self._batcher.num_waiting,
            saturated=self._batcher.num_waiting > 0,
        )

    async def is_alive(self) -> bool:
        return bool(self._batcher_task and not self._batcher_task.done())

    async def metrics(self) -> bytes:
        return generate_latest(self._metrics.registry)

    async def stop(self) -> None:
        if self._batcher_task:
            self._batcher_task.cancel()
        self._executor.shutdown(wait=False, cancel_futures=True)


def _build_sequences(
    request: ChatRequest | CompletionRequest, model: LanguageModel
) -> list[Sequence]:
    """Returns `n` sequences for each prompt, in the order of the response's choices."""
    _require_in_vocabulary(list(request.logit_bias), "logit_bias", model)
    _require_in_vocabulary(list(request.stop_token_ids), "stop_token_ids", model)
    sequences = []
    for prompt in _tokenize_prompts(request, model):
        sampling = _sampling_params(request, len(prompt), model)
        for choice in range(request.n):
            seed = secrets.token_hex(8) if request.seed is None else f"{request.seed}/{choice}"
            sequence = Sequence(
                tokens=list(prompt),
                num_prompt_tokens=len(prompt),
                sampling=sampling,
                seed=seed,
                cache_salt=request.cache_salt,
            )
            sequences.append(sequence)
    return sequences


def _resume_sequence(sequence: Sequence, tokens: list[int], model: LanguageModel) -> None:
    """Appends the tokens that another replica has delivered, as if this one had generated them."""
    _require_in_vocabulary(tokens, "token_ids", model)
    # This replica may have a shorter context than the one that began the answer.
    if len(tokens) >= sequence.sampling.max_tokens:
        raise context_exceeded(model.context_tokens, "the answer so far fills it", "max_tokens")
    sequence.tokens += tokens


def _tokenize_prompts(
    request: ChatRequest | CompletionRequest, model: LanguageModel
) -> list[list[int]]:
    """Returns the tokens of each prompt, and rejects a prompt that is empty or too long."""
    if isinstance(request, ChatRequest):
        if not model.chat:
            raise no_chat_template()
        param, characters = "messages", sum(len(message.content) for message in request.messages)
    else:
        param, characters = "prompt", max(len(prompt) for prompt in request.prompt)
    if characters > model.context_tokens * _MAX_CHARACTERS_PER_TOKEN:
        detail = f"the prompt has {characters} characters"
        raise context_exceeded(model.context_tokens, detail, param)
    if isinstance(request, ChatRequest):
        prompts = [model.encode_chat(request)]
    else:
        prompts = [model.encode(p) if isinstance(p, str) else p for p in request.prompt]
    for prompt in prompts:
        if not prompt:
            raise ApiError(400, "The prompt is empty.", param=param)
        if len(prompt) >= model.context_tokens:
            raise context_exceeded(
                model.context_tokens, f"the prompt has at least {len(prompt)}", param
            )
        _require_in_vocabulary(prompt, param, model)
    return prompts


def _sampling_params(
    request: ChatRequest | CompletionRequest, prompt_tokens: int, model: LanguageModel
) -> SamplingParams:
    """Merges the request's settings with the model's defaults, and checks that the output fits."""
    remaining_tokens = model.context_tokens - prompt_tokens
    requested_tokens = request.max_completion_tokens or request.max_tokens
    if requested_tokens and requested_tokens > remaining_tokens:
        param = "max_completion_tokens" if request.max_completion_tokens else "max_tokens"
        detail = f"the prompt has {prompt_tokens} and {param} asks for {requested_tokens} more"
        raise context_exceeded(model.context_tokens, detail, param)
    if isinstance(request, ChatRequest):
        default_max_tokens = model.default_max_tokens
        top_logprobs = request.top_logprobs if request.logprobs else None
    else:
        default_max_tokens = _COMPLETION_DEFAULT_MAX_TOKENS
        top_logprobs = request.logprobs
    max_tokens = requested_tokens or min(default_max_tokens, remaining_tokens)
    if request.min_tokens > max_tokens:
        raise ApiError(400, f"min_tokens is over max_tokens, {max_tokens}.", param="min_tokens")

    stop_token_ids = request.stop_token_ids
    if not request.ignore_eos:
        stop_token_ids |= model.stop_token_ids
    optional_params: dict[str, Any] = {}
    for name in _PARAMS_WITH_MODEL_DEFAULTS:
        if getattr(request, name) is not None:
            optional_params[name] = getattr(request, name)
        elif name in model.sampling_defaults:
            optional_params[name] = model.sampling_defaults[name]
    return SamplingParams(
        max_tokens=max_tokens,
        min_tokens=request.min_tokens,
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        logit_bias=request.logit_bias,
        stop=tuple(request.stop),
        stop_token_ids=stop_token_ids,
        top_logprobs=top_logprobs,
        **optional_params,
    )


def _require_in_vocabulary(tokens: list[int], param: str, model: LanguageModel) -> None:
    if tokens and (min(tokens) < 0 or max(tokens) >= model.vocabulary_size):
        message = f"{param} has a token id outside the vocabulary of {model.vocabulary_size}."
        raise ApiError(400, message, param=param)
