"""Times the requests that a replica relays to vLLM or to a custom container.

Times are taken here, as the answer passes. Token counts come from the answer's `usage`. If a
stream has none, its tokens are estimated from the size of its request and the
number of its events, and scaled to vLLM's counters where the server has those.
"""

import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from serve.api.request_context import RequestContext
from serve.api.sse import DONE
from serve.engines.timings import Stopwatch, TimingLog, queued_s
from serve.engines.vllm.metrics import VllmTotals
from serve.protocol import MAX_REPORTED, RequestTiming

_TOKENS_PER_BYTE = 0.25  # of English, until the server has counted some
_MEMORY_REQUESTS = 100  # the ratios follow about this many
# The second name of each is the Responses API's.
_PROMPT_TOKENS = re.compile(rb'"(?:prompt|input)_tokens": ?([0-9]{1,8})')
_OUTPUT_TOKENS = re.compile(rb'"(?:completion|output)_tokens": ?([0-9]{1,8})')
_CACHED_TOKENS = re.compile(rb'"cached_tokens": ?([0-9]{1,8})')
_USAGE_BYTES = 500


class _Usage(NamedTuple):
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None


class _Ratio:
    """The ratio of what a server counted to what was seen of the same requests here."""

    def __init__(self, guess: float) -> None:
        self.value = guess
        self._counted = self._seen = 0.0

    def add(self, counted: float, seen: float, requests: int) -> None:
        kept = (1 - 1 / _MEMORY_REQUESTS) ** requests
        self._counted = kept * self._counted + max(0, counted)
        self._seen = kept * self._seen + seen
        if self._seen:
            self.value = self._counted / self._seen


@dataclass(eq=False)
class _Relayed:
    """What has been seen of one request."""

    watch: Stopwatch
    body_bytes: int
    choices: int
    streams: bool
    events: int = 0
    last_chunks: tuple[bytes, bytes] = (b"", b"")  # the usage and `[DONE]` may come apart
    usage: _Usage = field(default_factory=_Usage)
    complete: bool = False

    @property
    def outputs(self) -> int:
        """The tokens of an answer that is not streamed, and else its events."""
        return self.events if self.streams else self.usage.output_tokens or 1


class RelayTimer:
    """Fills a `TimingLog`, whose prefill it counts in bytes until a timing is reported."""

    def __init__(self, log: TimingLog) -> None:
        self._log = log
        self._awaiting_first_token: set[_Relayed] = set()  # those that do not stream
        self._ended: list[tuple[_Relayed, RequestTiming]] = []  # until the next `report`
        self._totals = VllmTotals()
        self._tokens_per_byte = _Ratio(_TOKENS_PER_BYTE)
        self._tokens_per_event = _Ratio(1)
        self._cached_share = _Ratio(0)

    @contextmanager
    def time(
        self, ctx: RequestContext, fields: Mapping[str, Any]
    ) -> Iterator[Callable[[bytes], None]]:
        """Times the block, and yields a function to call with each part of a good answer."""
        if not ctx.api.uses_tokens:  # it would pass for a very quick request to the model
            yield lambda data: None
            return
        log, choices = self._log, fields.get("n")
        request = _Relayed(
            log.start(queued_s(ctx.headers), time.monotonic()),
            body_bytes=len(ctx.body),
            choices=choices if isinstance(choices, int) and choices > 1 else 1,
            streams=fields.get("stream") is True,
        )
        if not request.streams:  # its first token cannot be seen, so its prefill counts now
            log.prefill_tokens += request.body_bytes
            request.watch.prefill_before_tokens = request.body_bytes
            self._awaiting_first_token.add(request)

        def on_output(data: bytes) -> None:
            if request.streams:
                events = data.count(b"data: {") or data.count(b"data:{")
                if events and not request.events:
                    log.prefill_tokens += request.body_bytes
                    log.mark_first_token(request.watch, time.monotonic())
                request.events += events
            request.last_chunks = request.last_chunks[1], data

        try:
            yield on_output
        finally:
            timing = log.stop(
                request.watch, time.monotonic(), prompt_tokens=0, cached_tokens=0, output_tokens=0
            )
            ending, request.last_chunks = b"".join(request.last_chunks), (b"", b"")
            request.usage = _read_usage(ending)
            request.complete = ctx.finished or DONE in ending
            if request.events or request.usage.prompt_tokens:
                self._ended.append((request, timing))
            else:
                self._awaiting_first_token.discard(request)

    def report(self, totals: VllmTotals | None, read_at_s: float) -> None:
        """Reports the requests that had ended when the server's counters, if any, were read."""
        ended = [pair for pair in self._ended if pair[1].ended_s <= read_at_s]
        del self._ended[: len(ended)]
        complete = [request for request, _ in ended if request.complete]
        if totals:
            change = VllmTotals._make(a - b for a, b in zip(totals, self._totals, strict=True))
            self._totals = totals
            self._calibrate_by_counters(change, complete)
            self._assign_first_tokens(change)
        else:
            self._calibrate_by_usage(complete)
        for request, timing in ended:
            self._awaiting_first_token.discard(request)
            self._fill_in(timing, request)
            self._log.report(timing)

    def _calibrate_by_counters(self, change: VllmTotals, requests: list[_Relayed]) -> None:
        count = len(requests)
        body_bytes = sum(request.body_bytes * request.choices for request in requests)
        self._tokens_per_byte.add(change.prompt_tokens, body_bytes, count)
        self._tokens_per_event.add(change.output_tokens, sum(r.outputs for r in requests), count)
        self._cached_share.add(change.cached_tokens, change.prompt_tokens, count)

    def _calibrate_by_usage(self, requests: list[_Relayed]) -> None:
        for request in requests:
            if prompt_tokens := request.usage.prompt_tokens:
                self._tokens_per_byte.add(prompt_tokens, request.body_bytes, 1)
                self._cached_share.add(request.usage.cached_tokens or 0, prompt_tokens, 1)

    def _assign_first_tokens(self, change: VllmTotals) -> None:
        """Gives the latest mean time to first token to the unstreamed requests that are as old."""
        if change.first_tokens <= 0:
            return
        mean_s, now_s = max(0, change.first_token_seconds) / change.first_tokens, time.monotonic()
        for request in list(self._awaiting_first_token):
            if now_s - request.watch.admitted_s >= mean_s:
                request.watch.first_token_s = mean_s
                self._awaiting_first_token.remove(request)

    def _fill_in(self, timing: RequestTiming, request: _Relayed) -> None:
        """Gives a timing its token counts, and turns its prefill from bytes into tokens."""
        usage, cached_share = request.usage, min(1, self._cached_share.value)
        tokens_per_byte = self._tokens_per_byte.value or _TOKENS_PER_BYTE
        prompt_tokens = usage.prompt_tokens or request.body_bytes * tokens_per_byte
        timing.prompt_tokens = min(prompt_tokens, MAX_REPORTED)
        timing.cached_tokens = timing.prompt_tokens * cached_share
        if usage.cached_tokens is not None:
            timing.cached_tokens = usage.cached_tokens
        output_tokens = usage.output_tokens or request.events * (self._tokens_per_event.value or 1)
        timing.output_tokens = min(max(1, output_tokens / request.choices), MAX_REPORTED)
        prefill_per_byte = tokens_per_byte * (1 - cached_share)
        timing.prefill_before_tokens = min(
            timing.prefill_before_tokens * prefill_per_byte, MAX_REPORTED
        )
        timing.prefill_after_tokens = min(
            timing.prefill_after_tokens * prefill_per_byte, MAX_REPORTED
        )
        if request.watch.first_token_s is not None:
            timing.first_token_s = min(request.watch.first_token_s, timing.total_s)


def _read_usage(ending: bytes) -> _Usage:
    """Finds the last `usage` of an answer without parsing it, since it may be megabytes long."""
    start = ending.rfind(b'"usage"')
    usage = ending[start : start + _USAGE_BYTES] if start >= 0 else b""
    found = (pattern.search(usage) for pattern in (_PROMPT_TOKENS, _OUTPUT_TOKENS, _CACHED_TOKENS))
    return _Usage._make(int(match[1]) if match else None for match in found)
