"""Defines what the native engines need of a model, real or synthetic."""

from array import array
from collections.abc import Collection
from typing import Any, NamedTuple, Protocol, runtime_checkable

from serve.engines.native.request import ChatRequest, GenerationRequest
from serve.engines.native.schedule import ScheduledSequence, SchedulerLimits, Sequence


class SampledToken(NamedTuple):
    """A generated token, with log-probabilities if the request asked for them."""

    id: int
    logprob: float = 0.0
    top_logprobs: tuple[tuple[int, float], ...] = ()  # pairs of token id and log-probability


class ToolCall(NamedTuple):
    """A whole call that the model has made."""

    name: str
    arguments: str  # a JSON object


class ToolParser(Protocol):
    """Separates the tool calls of one choice from its content."""

    def feed(self, text: str, is_last: bool) -> list[str | ToolCall]:
        """Returns what this text completes. A call that is cut short or malformed is content."""


class TextModel(Protocol):
    """A model's limits and its tokenizer."""

    limits: SchedulerLimits
    context_tokens: int
    vocabulary_size: int
    chat: bool  # whether it has a chat template

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]: ...

    def encode_chat(self, request: ChatRequest) -> list[int]:
        """Applies the chat template, and tokenizes the result."""

    def decode(self, tokens: list[int], skip_special_tokens: bool = True) -> str: ...

    def token_strings(self, tokens: list[int]) -> list[str]:
        """Returns each token as the vocabulary spells it."""


@runtime_checkable
class LanguageModel(TextModel, Protocol):
    """A model that generates text."""

    default_max_tokens: int  # for a chat request that sets none
    stop_token_ids: frozenset[int]
    sampling_defaults: dict[str, Any]

    def token_bytes(self, token: int) -> bytes:
        """Returns one token's bytes, which need not be whole characters."""

    def constrain(self, request: GenerationRequest, sequences: list[Sequence]) -> None:
        """Binds the sequences to the request's forced tool calls or, without any, to its schema."""

    def tool_parser(self, request: ChatRequest) -> ToolParser | None:
        """Returns a parser for one choice, or None if this model never calls a tool."""

    def reuse_prefix(self, prefix_source: Sequence, num_tokens: int) -> Any:
        """Returns a KV cache with the source's first tokens, or None if they must be computed."""

    def step(self, batch: list[ScheduledSequence]) -> list[SampledToken | None]:
        """Runs one forward pass, and returns a token for each sequence that samples one.

        A step that has failed must be safe to repeat.
        """


@runtime_checkable
class EmbeddingModel(TextModel, Protocol):
    """A model that turns a text into a vector."""

    matryoshka_dimensions: Collection[int]  # the sizes that its vectors may be cut to, if any

    def embed(self, prompts: list[list[int]], dimensions: int | None) -> list["array[float]"]:
        """Runs one forward pass, and returns a vector of float32 for each prompt."""
