"""What a replica needs from an engine."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from serve.exchange import Exchange


@dataclass(frozen=True)
class EngineSettings:
    served_name: str
    args: tuple[str, ...] = ()
    gpus: int = 0
    memory_limit_bytes: int | None = None
    max_concurrency: int | None = None


class Activity(NamedTuple):
    busy: bool
    progress: float  # any number that changes while work is getting done
    waiting: int = 0
    saturated: bool = False  # one more request would only wait inside the engine


class Engine(Protocol):
    """Methods raise `HeadraceError` when the engine cannot go on."""

    name: str
    needs_weights: bool
    notes: list[str]  # what the user should know about how it runs
    capacity: int  # this and `chat` are known after `load`
    chat: bool

    async def prepare(self) -> None:
        """The slow work that needs no weights; it runs during the pull."""

    def require_fit(self, weight_bytes: int) -> None: ...

    async def load(self, folder: Path) -> None: ...

    async def respond(self, exchange: Exchange) -> None:
        """Cancelling this stops the generation."""

    async def activity(self) -> Activity: ...

    async def metrics(self) -> bytes:
        """Tokens and their latencies, as Prometheus text."""

    async def stop(self) -> None: ...
