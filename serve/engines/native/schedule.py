"""Decides which sequences run in the next forward pass, and how many tokens of each.

As in vLLM's scheduler, a sequence has no prefill or decode state: it only has tokens that are not
computed yet. One such token is a decode, and more are a prefill, which may be split into chunks.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


@dataclass(frozen=True)
class SamplingParams:
    """The settings that choose a sequence's tokens and end it."""

    max_tokens: int
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    stop: tuple[str, ...] = ()
    stop_token_ids: frozenset[int] = frozenset()
    top_logprobs: int | None = None  # None asks for no log-probabilities at all


@dataclass(eq=False)
class Sequence:
    """One choice of a request, while it is being generated."""

    tokens: list[int]  # the prompt, then the output so far
    num_prompt_tokens: int
    sampling: SamplingParams
    seed: str = ""
    cache_salt: str = ""  # sequences with different salts never share a prefix
    num_computed_tokens: int = 0  # how many of `tokens` are in the KV cache
    num_cached_tokens: int = 0  # how many of those it took from another sequence
    kv_cache: Any = None  # in whatever form the model keeps it
    grammar: Any = None  # likewise; it decides which tokens may come next
    tool_parser: Any = None  # a `ToolParser`, if the output may have tool calls

    @property
    def prompt_tokens(self) -> list[int]:
        return self.tokens[: self.num_prompt_tokens]

    @property
    def output_tokens(self) -> list[int]:
        return self.tokens[self.num_prompt_tokens :]

    @property
    def num_output_tokens(self) -> int:
        return len(self.tokens) - self.num_prompt_tokens

    @property
    def num_cached_prompt_tokens(self) -> int:
        """One that was resumed or preempted may have taken some of its output too."""
        return min(self.num_cached_tokens, self.num_prompt_tokens)

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self.tokens) - self.num_computed_tokens

    def random_uniform(self) -> float:
        """Returns a number in [0, 1) that depends on the seed and the position, not the batch."""
        digest = hashlib.blake2b(f"{self.seed}/{len(self.tokens)}".encode(), digest_size=6)
        return int.from_bytes(digest.digest()) / 2**48


@dataclass(frozen=True)
class SchedulerLimits:
    """The bounds on what runs at once."""

    max_sequences: int
    prefill_budget_tokens: int  # for each step; bounds how long a prompt delays others' decodes
    kv_cache_tokens: int


class ScheduledSequence(NamedTuple):
    """A sequence, and how many of its uncomputed tokens go through the model in this step."""

    sequence: Sequence
    num_tokens: int

    @property
    def token_ids(self) -> list[int]:
        start = self.sequence.num_computed_tokens
        return self.sequence.tokens[start : start + self.num_tokens]

    @property
    def samples_token(self) -> bool:
        """Returns whether this step yields a token: it is a decode, or a prefill's last chunk."""
        return self.num_tokens == self.sequence.num_uncomputed_tokens


class ScheduledBatch(NamedTuple):
    """The plan of one step."""

    scheduled: list[ScheduledSequence]
    waiting: list[Sequence]  # any that ran before are preempted: their KV cache is recomputed later


def schedule(sequences: list[Sequence], limits: SchedulerLimits) -> ScheduledBatch:
    """Plans one step, first come, first served. `sequences` are in order of arrival.

    Every running sequence that decodes gets its one token, and the prefills share the token budget.
    """
    num_running = kv_cache_tokens = 0
    for sequence in sequences[: limits.max_sequences]:
        kv_cache_tokens += len(sequence.tokens)
        if num_running > 0 and kv_cache_tokens > limits.kv_cache_tokens:
            break
        num_running += 1
    running, waiting = sequences[:num_running], sequences[num_running:]

    decodes = [ScheduledSequence(s, 1) for s in running if s.num_uncomputed_tokens == 1]
    prefilling = [s for s in running if s.num_uncomputed_tokens > 1]
    prefills = _chunk_prefills(prefilling, limits.prefill_budget_tokens)
    return ScheduledBatch(decodes + prefills, waiting)


def _chunk_prefills(sequences: list[Sequence], token_budget: int) -> list[ScheduledSequence]:
    """Divides a step's token budget among the sequences that are in prefill.

    The oldest gets half, so that it cannot starve. The remainder goes to the shortest first, so
    that a short prompt does not wait for a long one.
    """
    if not sequences:
        return []
    oldest = sequences[0]
    chunks = {oldest: min(oldest.num_uncomputed_tokens, (token_budget + 1) // 2)}
    token_budget -= chunks[oldest]
    for sequence in sorted(sequences, key=lambda sequence: sequence.num_uncomputed_tokens):
        chunk_tokens = chunks.get(sequence, 0)
        extra_tokens = min(token_budget, sequence.num_uncomputed_tokens - chunk_tokens)
        if extra_tokens > 0:
            chunks[sequence] = chunk_tokens + extra_tokens
            token_budget -= extra_tokens
    return [ScheduledSequence(sequence, num_tokens) for sequence, num_tokens in chunks.items()]


def find_prefix_source(sequence: Sequence, candidates: list[Sequence]) -> tuple[Sequence, int]:
    """Returns the candidate that has the longest prefix of `sequence` cached, and that length."""
    matches = [(candidate, _cached_prefix_length(sequence, candidate)) for candidate in candidates]
    return max(matches, key=lambda match: match[1])


def _cached_prefix_length(sequence: Sequence, source: Sequence) -> int:
    if source.cache_salt != sequence.cache_salt:
        return 0
    # The last token is always computed, since the next is sampled from its logits.
    max_length = min(source.num_computed_tokens, len(sequence.tokens) - 1)
    for index in range(max_length):
        if source.tokens[index] != sequence.tokens[index]:
            return index
    return max_length
