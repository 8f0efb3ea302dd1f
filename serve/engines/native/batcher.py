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
from functools import partial
from typing import Literal, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Histogram

from serve.api.errors import ApiError
from serve.engines.native.detokenizer import Detokenizer, StopStringFilter
from serve.engines.native.model import LanguageModel, SampledToken, ToolCall
from serve.engines.native.schedule import (
    SamplingParams,
    ScheduledBatch,
    ScheduledSequence,
    Sequence,
    find_prefix_source,
    schedule,
)
from serve.engines.timings import TimingLog

log = logging.getLogger(__name__)
_MIN_REUSED_PREFIX_TOKENS = 8  # nearly all prompts begin with the same few
_LATENCY_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)

FinishReason = Literal["stop", "length"]


class TokenOutput(NamedTuple):
    """What one token adds to one choice of a request."""

    choice_index: int
    text: str
    token: SampledToken
    finish_reason: FinishReason | None
    stop_string: str | None  # the one that has ended the choice
    parts: list[str | ToolCall]  # `text` once a tool parser has read it, which may hold it back


# Bounded by the request: it never holds more than max_tokens for each choice.
OutputQueue = asyncio.Queue[TokenOutput | ApiError]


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
        self.model = model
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
                # The marks around a tool call may be special tokens.
                decode = partial(self.model.decode, skip_special_tokens=not sequence.tool_parser)
                state = _OutputState(
                    choice_index=choice_index,
                    queue=queue,
                    detokenizer=Detokenizer(decode, sequence.prompt_tokens),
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
            batch = schedule(sequences, self.model.limits)
            starting = [s for s, _ in batch.scheduled if s.num_computed_tokens == 0]
            if not any(self._reuse_prefix(sequence, sequences) for sequence in starting):
                return batch

    def _reuse_prefix(self, sequence: Sequence, candidates: list[Sequence]) -> bool:
        """Skips the prefill of a prefix that another sequence has cached; returns True if so."""
        prefix_source, num_tokens = find_prefix_source(sequence, candidates)
        if num_tokens < _MIN_REUSED_PREFIX_TOKENS:
            return False
        kv_cache = self.model.reuse_prefix(prefix_source, num_tokens)
        if not kv_cache:
            return False
        sequence.num_computed_tokens, sequence.kv_cache = num_tokens, kv_cache
        sequence.num_cached_tokens = num_tokens
        return True

    async def _step(self, batch: list[ScheduledSequence]) -> None:
        """Runs one forward pass. If it fails, runs each sequence alone, to fail only the cause."""
        try:
            loop = asyncio.get_running_loop()
            tokens = await loop.run_in_executor(self._executor, self.model.step, batch)
        except Exception as error:
            if len(batch) > 1:
                for item in batch:
                    await self._step([item])
            elif state := self._unfinished.pop(batch[0].sequence, None):
                if not isinstance(error, ApiError):
                    log.exception("a request failed in the model")
                    error = ApiError(500, f"Generation failed: {error}")
                state.queue.put_nowait(error)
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
        parts: list[str | ToolCall] = [text] if text else []
        if sequence.tool_parser:
            parts = sequence.tool_parser.feed(text, is_last=bool(finish_reason))
        stop_string = state.stop_filter.matched
        output = TokenOutput(state.choice_index, text, token, finish_reason, stop_string, parts)
        state.queue.put_nowait(output)

    def _record_metrics(self, sequence: Sequence, state: _OutputState) -> None:
        now_s = time.monotonic()
        if state.awaits_first_token:
            self._metrics.first_token.observe(now_s - state.last_token_s)
            self._metrics.prompt_tokens.inc(sequence.num_prompt_tokens)
        else:
            self._metrics.per_token.observe(now_s - state.last_token_s)
        self._metrics.generated_tokens.inc()
        state.awaits_first_token, state.last_token_s = False, now_s
