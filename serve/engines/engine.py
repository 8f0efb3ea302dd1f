"""Defines the interface between a replica and its engine."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from pydantic import ValidationError

from serve.api.errors import ApiError
from serve.api.json_body import JsonBody
from serve.api.request_context import RequestContext
from serve.engines.timings import TimingLog
from serve.protocol import DELIVERED_FIELD, RESUMABLE_HEADER, DeliveredOutput


@dataclass(frozen=True)
class EngineSettings:
    """The options of `headrace serve` that concern the engine."""

    served_name: str
    args: tuple[str, ...] = ()  # the engine's own flags, spelt as vLLM spells them
    gpus: int = 0
    memory_limit_bytes: int | None = None
    max_concurrency: int | None = None
    rank: int = 0
    hosts: tuple[str, ...] = ()  # the hosts of the gang, by rank; empty on a single node


class EngineStats(NamedTuple):
    """A reading of an engine's load, which drives the replica's admission and its watchdog."""

    busy: bool
    progress: float  # any number that changes while work is getting done
    waiting: int = 0  # sequences in the engine's own queue
    saturated: bool = False  # one more request would only wait inside the engine


class Engine(Protocol):
    """Loads a model and answers inference requests.

    A replica calls `prepare`, `require_loadable` and `require_fit` during the pull, then `load`,
    and `stop` at its end. Methods raise `HeadraceError` when the engine cannot go on.
    """

    name: str
    needs_weights: bool
    needs_hf_model: bool  # the weights must be a Hugging Face model or a GGUF file
    notes: list[str]  # warnings for the user, such as flags that are ignored
    capacity: int  # the most requests at once; final after `load`
    chat: bool  # whether the model has a chat template; final after `load`
    adapters: tuple[str, ...]  # the LoRA adapters that it serves besides the base model
    context_tokens: int  # max_model_len; 0 if it is unknown; final after `load`
    kv_cache_tokens: int  # likewise
    timings: TimingLog  # of the requests that it has answered

    async def prepare(self) -> None:
        """Does the slow work that needs no weights, such as imports."""

    def require_loadable(self, model_path: str, missing_tokenizer: str) -> None:
        """Raises if the engine cannot load this folder or GGUF file, by what the listing shows.

        `missing_tokenizer` is the message for a model that has no tokenizer, and else is empty.
        """

    def require_fit(self, weight_bytes: int) -> None:
        """Raises if weights of this size cannot fit in memory."""

    async def load(self, folder: Path) -> None:
        """Loads the model's folder or GGUF file, and returns when requests can be taken."""

    async def respond(self, ctx: RequestContext) -> None:
        """Answers one request. Cancelling the call aborts the generation."""

    async def stats(self) -> EngineStats:
        """Returns the current load, and raises if the engine has died."""

    async def is_alive(self) -> bool:
        """Returns false if the engine is known to have died. One that is only slow is alive."""

    async def metrics(self) -> bytes:
        """Returns token counts and latencies as Prometheus text."""

    async def stop(self) -> None: ...


def pop_delivered(ctx: RequestContext, body: JsonBody) -> DeliveredOutput | None:
    """Removes and returns the output so far, which a gateway adds when it resumes a stream."""
    if ctx.headers.get(RESUMABLE_HEADER) != "continue":
        return None
    try:
        return DeliveredOutput.model_validate_json(bytes(body.raw.pop(DELIVERED_FIELD, b"")))
    except ValidationError:
        raise ApiError(400, f"{DELIVERED_FIELD} is missing or malformed.") from None
