"""The continuous-batching loop. Requests join and leave between steps, which run on a thread."""

import asyncio
import logging
import time
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from serve.api.errors import ApiError
from serve.engines.native.metrics import TokenMetrics
from serve.engines.native.model import LanguageModel
from serve.engines.native.schedule import ScheduledBatch, best_lender, plan_step
from serve.engines.native.sequence import Piece, Sampling, Sequence, Token, Work
from serve.engines.native.text import Detokenizer, StopStringFilter

log = logging.getLogger(__name__)
_LEAST_BORROWED = 8  # tokens; nearly all prompts begin with the same few

# A request's queue never holds more than its max_tokens for each choice.
Pieces = asyncio.Queue[Piece | ApiError]


@dataclass
class _Listener:
    choice: int
    pieces: Pieces
    detokenizer: Detokenizer
    stops: StopStringFilter
    last_token_s: float
    first: bool = True

    def text_of(self, token: int, count: int, sampling: Sampling) -> str:
        text = "" if token in sampling.end_tokens else self.detokenizer.add(token)
        return self.stops.add(text) if count >= sampling.min_tokens else text


class Batcher:
    def __init__(self, model: LanguageModel, thread: Executor, metrics: TokenMetrics) -> None:
        self._model, self._thread, self._metrics = model, thread, metrics
        self._listeners: dict[Sequence, _Listener] = {}  # oldest first
        self._joined = asyncio.Event()
        self.steps = 0
        self.waiting = 0

    @property
    def busy(self) -> bool:
        return bool(self._listeners)

    @contextmanager
    def generating(self, sequences: list[Sequence]) -> Iterator[Pieces]:
        """The pieces of these choices as they come. Leaving stops any that are unfinished."""
        pieces = Pieces()
        try:
            for choice, sequence in enumerate(sequences):
                detokenizer = Detokenizer(
                    self._model.decode, sequence.tokens[: sequence.prompt_length]
                )
                stops = StopStringFilter(sequence.sampling.stop)
                listener = _Listener(choice, pieces, detokenizer, stops, time.monotonic())
                # A resumed answer may hold half a character, or the start of a stop string.
                for count, token in enumerate(sequence.tokens[sequence.prompt_length :], 1):
                    listener.text_of(token, count, sequence.sampling)
                self._listeners[sequence] = listener
            self._joined.set()
            yield pieces
        finally:
            for sequence in sequences:
                self._listeners.pop(sequence, None)

    async def run(self) -> None:
        while True:
            while self._listeners:
                step = self._plan()
                self.waiting = len(step.waiting)
                for sequence in step.waiting:
                    sequence.computed, sequence.memory = 0, None
                await self._step(step.work)
            self.waiting = 0
            self._joined.clear()
            await self._joined.wait()

    def _plan(self) -> ScheduledBatch:
        """A prompt skips the start that it has in common with a sequence that is running."""
        sequences = list(self._listeners)
        while True:
            step = plan_step(sequences, self._model.limits)
            beginners = [sequence for sequence, _ in step.work if not sequence.computed]
            if not any(self._borrow(sequence, sequences) for sequence in beginners):
                return step

    def _borrow(self, sequence: Sequence, others: list[Sequence]) -> bool:
        lender, length = best_lender(sequence, others)
        if length >= _LEAST_BORROWED and (memory := self._model.prefix_memory(lender, length)):
            sequence.computed, sequence.memory = length, memory
        return sequence.computed > 0

    async def _step(self, work: list[Work]) -> None:
        try:
            loop = asyncio.get_running_loop()
            tokens = await loop.run_in_executor(self._thread, self._model.step, work)
        except Exception as error:
            if len(work) > 1:  # find whose fault it is, and spare the others
                for item in work:
                    await self._step([item])
            elif listener := self._listeners.pop(work[0].sequence, None):
                log.exception("a request failed in the model")
                listener.pieces.put_nowait(ApiError(500, f"Generation failed: {error}"))
            return
        self.steps += 1
        for (sequence, length), token in zip(work, tokens, strict=True):
            sequence.computed += length
            if token is not None and (listener := self._listeners.get(sequence)):
                self._record(sequence, token, listener)

    def _record(self, sequence: Sequence, token: Token, listener: _Listener) -> None:
        sequence.tokens.append(token.id)
        self._measure(sequence, listener)
        sampling = sequence.sampling
        text = listener.text_of(token.id, sequence.generated, sampling)
        finish_reason: Literal["stop", "length"] | None = None
        if token.id in sampling.end_tokens or listener.stops.stopped:
            finish_reason = "stop"
        elif sequence.generated >= sampling.max_tokens:
            finish_reason = "length"
        if finish_reason:
            text += listener.stops.flush()
            sequence.memory = None
            del self._listeners[sequence]
        listener.pieces.put_nowait(Piece(listener.choice, text, token, finish_reason))

    def _measure(self, sequence: Sequence, listener: _Listener) -> None:
        now_s, metrics = time.monotonic(), self._metrics
        first, listener.first = listener.first, False
        (metrics.first_token if first else metrics.per_token).observe(now_s - listener.last_token_s)
        listener.last_token_s = now_s
        metrics.generated_tokens.inc()
        if first:
            metrics.prompt_tokens.inc(sequence.prompt_length)
