"""Runs the continuous-batching loop over a language model.

Requests join and leave between steps. Each step runs on a thread, so the event loop stays free.
"""

import asyncio
import logging
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from prometheus_client import CollectorRegistry, Counter, Histogram

from serve.api.errors import ApiError
from serve.engines.native.detokenizer import Detokenizer, StopStringFilter
from serve.engines.native.request import ChatRequest
from serve.engines.native.schedule import (
    SamplingParams,
    ScheduledBatch,
    ScheduledSequence,
    SchedulerLimits,
    Sequence,
    find_prefix_source,
    schedule,
)
from serve.engines.timings import TimingLog

log = logging.getLogger(__name__)
_MIN_REUSED_PREFIX_TOKENS = 8  # nearly all prompts begin with the same few
_LATENCY_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)

FinishReason = Literal["stop", "length"]


class SampledToken(NamedTuple):
    """A generated token, with log-probabilities if the request asked for them."""

    id: int
    logprob: float = 0.0
    top_logprobs: tuple[tuple[int, float], ...] = ()  # pairs of token id and log-probability


class TokenOutput(NamedTuple):
    """What one token adds to one choice of a request."""

    choice_index: int
    text: str
    token: SampledToken
    finish_reason: FinishReason | None


# Bounded by the request: it never holds more than max_tokens for each choice.
OutputQueue = asyncio.Queue[TokenOutput | ApiError]


class LanguageModel(Protocol):
    """A model and its tokenizer, real or synthetic."""

    limits: SchedulerLimits
    context_tokens: int
    vocabulary_size: int
    default_max_tokens: int  # for a chat request that sets none
    stop_token_ids: frozenset[int]
    sampling_defaults: dict[str, Any]
    chat: bool  # whether it has a chat template

    def encode(self, text: str) -> list[int]: ...

    def encode_chat(self, request: ChatRequest) -> list[int]:
        """Applies the chat template, and tokenizes the result."""

    def decode(self, tokens: list[int]) -> str:
        """Returns the text of these tokens, without special tokens."""

    def token_bytes(self, token: int) -> bytes:
        """Returns one token's bytes, which need not be whole characters."""

    def reuse_prefix(self, prefix_source: Sequence, num_tokens: int) -> Any:
        """Returns a KV cache with the source's first tokens, or None if they must be computed."""

    def step(self, batch: list[ScheduledSequence]) -> list[SampledToken | None]:
        """Runs one forward pass, and returns a token for each sequence that samples one.

        A step that has failed must be safe to repeat.
        """


class TokenMetrics:
    """Counts tokens and their latencies for Prometheus."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens read.")
        self.generated_tokens = self._counter("generated_tokens", "Tokens generated.")
        self.first_token = self._histogram("time_to_first_token", "From request to first token.")
        self.per_token = self._histogram("time_per_token", "Between one token and the next.")

    def _counter(self, name: str, help_text: str) -> Counter:
        return Counter(f"headrace_replica_{name}", help_text, registry=self.registry)

    def _histogram(self, name: str, help_text: str) -> Histogram:
        name = f"headrace_replica_{name}_seconds"
        return Histogram(name, help_text, buckets=_LATENCY_BUCKETS_S, registry=self.registry)


@dataclass
class _OutputState:
    """The state that turns one sequence's tokens into outputs, and the queue that takes them."""

    choice_index: int
    queue: OutputQueue
    detokenizer: Detokenizer
    stop_filter: StopStringFilter
    last_token_s: float  # the time of arrival, until the first token
    awaits_first_token: bool = True

    def detokenize(self, token: int, num_output_tokens: int, sampling: SamplingParams) -> str:
        """Returns the text that can be sent now. Stop strings count only from `min_tokens` on."""
        text = "" if token in sampling.stop_token_ids else self.detokenizer.add(token)
        if num_output_tokens < sampling.min_tokens:
            return text
        return self.stop_filter.add(text)


class Batcher:
    """Steps all unfinished sequences through the model, and queues their outputs by request."""

    def __init__(
        self, model: LanguageModel, executor: Executor, metrics: TokenMetrics, timings: TimingLog
    ) -> None:
        self._model = model
        self._executor = executor
        self._metrics = metrics
        self._timings = timings
        self._unfinished: dict[Sequence, _OutputState] = {}  # in order of arrival
        self._request_added = asyncio.Event()
        self.num_steps = 0
        self.num_waiting = 0

    @property
    def busy(self) -> bool:
        return bool(self._unfinished)

    @contextmanager
    def generate(self, sequences: list[Sequence]) -> Iterator[OutputQueue]:
        """Adds one request's sequences, and yields the queue of their outputs.

        Leaving the context aborts those that are unfinished.
        """
        queue = OutputQueue()
        try:
            for choice_index, sequence in enumerate(sequences):
                state = _OutputState(
                    choice_index=choice_index,
                    queue=queue,
                    detokenizer=Detokenizer(self._model.decode, sequence.prompt_tokens),
                    stop_filter=StopStringFilter(sequence.sampling.stop),
                    last_token_s=time.monotonic(),
                )
                # A resumed output may end in half a character, or in the start of a stop string.
                for count, token in enumerate(sequence.output_tokens, 1):
                    state.detokenize(token, count, sequence.sampling)
                self._unfinished[sequence] = state
            self._request_added.set()
            yield queue
        finally:
            for sequence in sequences:
                self._unfinished.pop(sequence, None)

    async def run(self) -> None:
        """Runs steps while there are sequences, and sleeps while there are none."""
        while True:
            while self._unfinished:
                batch = self._schedule()
                self.num_waiting = len(batch.waiting)
                for sequence in batch.waiting:  # preempts those that were running
                    sequence.num_computed_tokens, sequence.kv_cache = 0, None
                await self._step(batch.scheduled)
            self.num_waiting = 0
            self._request_added.clear()
            await self._request_added.wait()

    def _schedule(self) -> ScheduledBatch:
        """Plans a step, and plans again whenever a reused prefix has freed some token budget."""
        sequences = list(self._unfinished)
        while True:
            batch = schedule(sequences, self._model.limits)
            starting = [s for s, _ in batch.scheduled if s.num_computed_tokens == 0]
            if not any(self._reuse_prefix(sequence, sequences) for sequence in starting):
                return batch

    def _reuse_prefix(self, sequence: Sequence, candidates: list[Sequence]) -> bool:
        """Skips the prefill of a prefix that another sequence has cached; returns True if so."""
        prefix_source, num_tokens = find_prefix_source(sequence, candidates)
        if num_tokens < _MIN_REUSED_PREFIX_TOKENS:
            return False
        kv_cache = self._model.reuse_prefix(prefix_source, num_tokens)
        if not kv_cache:
            return False
        sequence.num_computed_tokens, sequence.kv_cache = num_tokens, kv_cache
        sequence.num_cached_tokens = num_tokens
        return True

    async def _step(self, batch: list[ScheduledSequence]) -> None:
        """Runs one forward pass. If it fails, runs each sequence alone, to fail only the cause."""
        try:
            loop = asyncio.get_running_loop()
            tokens = await loop.run_in_executor(self._executor, self._model.step, batch)
        except Exception as error:
            if len(batch) > 1:
                for item in batch:
                    await self._step([item])
            elif state := self._unfinished.pop(batch[0].sequence, None):
                log.exception("a request failed in the model")
                state.queue.put_nowait(ApiError(500, f"Generation failed: {error}"))
            return
        self.num_steps += 1
        self._timings.prefill_tokens += sum(count for _, count in batch if count > 1)
        for (sequence, num_tokens), token in zip(batch, tokens, strict=True):
            sequence.num_computed_tokens += num_tokens
            # A request may have been aborted while the step ran.
            if token is not None and sequence in self._unfinished:
                self._append_token(sequence, token)

    def _append_token(self, sequence: Sequence, token: SampledToken) -> None:
        """Adds a token to its sequence, checks the stop conditions, and queues the output."""
        state, sampling = self._unfinished[sequence], sequence.sampling
        sequence.tokens.append(token.id)
        self._record_metrics(sequence, state)
        text = state.detokenize(token.id, sequence.num_output_tokens, sampling)
        finish_reason: FinishReason | None = None
        if token.id in sampling.stop_token_ids or state.stop_filter.stopped:
            finish_reason = "stop"
        elif sequence.num_output_tokens >= sampling.max_tokens:
            finish_reason = "length"
        if finish_reason:
            text += state.stop_filter.flush()
            sequence.kv_cache = None
            del self._unfinished[sequence]
        state.queue.put_nowait(TokenOutput(state.choice_index, text, token, finish_reason))

    def _record_metrics(self, sequence: Sequence, state: _OutputState) -> None:
        now_s = time.monotonic()
        if state.awaits_first_token:
            self._metrics.first_token.observe(now_s - state.last_token_s)
            self._metrics.prompt_tokens.inc(sequence.num_prompt_tokens)
        else:
            self._metrics.per_token.observe(now_s - state.last_token_s)
        self._metrics.generated_tokens.inc()
        state.awaits_first_token, state.last_token_s = False, now_s
