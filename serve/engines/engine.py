"""What a replica needs from an engine."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from pydantic import ValidationError

from serve.api.errors import ApiError
from serve.api.request_context import RequestContext
from serve.protocol import DELIVERED_FIELD, RESUMABLE_HEADER, DeliveredOutput


@dataclass(frozen=True)
class EngineSettings:
    served_name: str
    args: tuple[str, ...] = ()
    gpus: int = 0
    memory_limit_bytes: int | None = None
    max_concurrency: int | None = None
    rank: int = 0
    hosts: tuple[str, ...] = ()  # of its gang, by rank


class Activity(NamedTuple):
    busy: bool
    progress: float  # any number that changes while work is getting done
    waiting: int = 0
    saturated: bool = False  # one more request would only wait inside the engine


def take_delivered(ctx: RequestContext, fields: dict[str, Any]) -> DeliveredOutput | None:
    """What a gateway added to a request whose answer is to be continued."""
    if ctx.headers.get(RESUMABLE_HEADER) != "continue":
        return None
    try:
        return DeliveredOutput.model_validate(fields.pop(DELIVERED_FIELD, None))
    except ValidationError:
        raise ApiError(400, f"{DELIVERED_FIELD} is missing or malformed.") from None


class Engine(Protocol):
    """Methods raise `HeadraceError` when the engine cannot go on."""

    name: str
    needs_weights: bool
    reads_model: bool  # the weights must be a Hugging Face model
    notes: list[str]  # what the user should know about how it runs
    capacity: int  # this and `chat` are known after `load`
    chat: bool
    adapters: tuple[str, ...]  # the names that it answers to besides its own

    async def prepare(self) -> None:
        """The slow work that needs no weights; it runs during the pull."""

    def require_fit(self, weight_bytes: int) -> None: ...

    async def load(self, folder: Path) -> None: ...

    async def respond(self, ctx: RequestContext) -> None:
        """Cancelling this stops the generation."""

    async def activity(self) -> Activity: ...

    async def metrics(self) -> bytes:
        """Tokens and their latencies, as Prometheus text."""

    async def stop(self) -> None: ...
