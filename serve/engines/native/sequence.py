"""One answer being generated."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


@dataclass(frozen=True)
class Sampling:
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
    end_tokens: frozenset[int] = frozenset()
    top_logprobs: int | None = None  # None asks for no log-probabilities at all


class Token(NamedTuple):
    id: int
    logprob: float = 0.0
    alternatives: tuple[tuple[int, float], ...] = ()


class Piece(NamedTuple):
    """What one token added to one choice."""

    choice: int
    text: str
    token: Token
    finish_reason: Literal["stop", "length"] | None


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then what has been generated
    prompt_length: int
    sampling: Sampling
    seed: str = ""
    cache_salt: str = ""  # sequences with different ones share no work
    computed: int = 0  # how many of `tokens` the model has seen
    memory: Any = None  # the model's keys and values for those

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    def draw(self) -> float:
        """A number in [0, 1) that depends on the seed and the position alone, never the batch."""
        digest = hashlib.blake2b(f"{self.seed}/{len(self.tokens)}".encode(), digest_size=6)
        return int.from_bytes(digest.digest()) / 2**48


class Work(NamedTuple):
    """A sequence's next `length` tokens go through the model."""

    sequence: Sequence
    length: int

    @property
    def yields_token(self) -> bool:
        return self.sequence.computed + self.length == len(self.sequence.tokens)
