"""What the batching loop needs from a model, real or synthetic."""

from typing import Any, Protocol

from serve.engines.native.request import ChatRequest
from serve.engines.native.schedule import Limits
from serve.engines.native.sequence import Sequence, Token, Work


class LanguageModel(Protocol):
    limits: Limits
    context_tokens: int
    vocabulary_size: int
    default_answer_tokens: int
    end_tokens: frozenset[int]
    sampling_defaults: dict[str, Any]
    chat: bool

    def encode(self, text: str) -> list[int]: ...

    def encode_chat(self, request: ChatRequest) -> list[int]: ...

    def decode(self, tokens: list[int]) -> str:
        """Without special tokens."""

    def spell(self, token: int) -> bytes:
        """One token's bytes, which need not be whole characters."""

    def prefix_memory(self, lender: Sequence, length: int) -> Any:
        """The memory of a sequence that has seen this one's first tokens; None to compute it."""

    def step(self, work: list[Work]) -> list[Token | None]:
        """One pass over all the work: a token for each that yields one. Safe to repeat."""
