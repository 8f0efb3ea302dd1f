"""The order in which waiting requests go: by priority, and within one, callers take turns."""

from bisect import insort
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from serve.gateway.balancer import Backend
from serve.protocol import Priority

PRIORITY_ORDER: dict[Priority, int] = {"high": 0, "normal": 1, "low": 2}


class WeightsId(NamedTuple):
    """What two replicas must share for one to continue the other's answer."""

    revision: str
    digest: str


@dataclass(slots=True, eq=False)
class QueuedRequest:
    """A request's place. `wake` is called when it is bound to a replica or turned away."""

    size_bytes: int
    wake: Callable[[], None]
    caller: str = ""
    rank: int = PRIORITY_ORDER["normal"]
    prefix_hashes: tuple[int, ...] = ()
    streams: bool = False
    number: int = 0
    pending_prefill_bytes: int = 0
    canary: bool = False
    waiting: bool = False
    backend: Backend | None = None
    bound_s: float = 0.0
    failed_on: Backend | None = None
    needs: WeightsId | None = None  # set once its answer has begun
    failure: str = ""  # why it was turned away; empty if that was to make room

    def prefill_done(self) -> None:
        """Its replica has no more of its prompt to get through."""
        if self.backend:
            self.backend.pending_prefill_bytes -= self.pending_prefill_bytes
        self.pending_prefill_bytes = 0


class FairQueue:
    """The requests that wait for one set of replicas."""

    def __init__(self) -> None:
        self.length = 0
        self.backends: list[Backend] = []
        self.unavailable_reason = ""  # why none of them will ever be served
        self._ranks: list[OrderedDict[str, deque[QueuedRequest]]] = [
            OrderedDict() for _ in PRIORITY_ORDER
        ]

    def __iter__(self) -> Iterator[QueuedRequest]:
        return (request for callers in self._ranks for own in callers.values() for request in own)

    def add(self, request: QueuedRequest) -> None:
        self.length += 1
        callers = self._ranks[request.rank]
        if not (own := callers.get(request.caller)):
            callers[request.caller] = deque([request])
        elif own[-1].number < request.number:
            own.append(request)
        else:
            insort(own, request, key=lambda other: other.number)

    def give_turn_back(self, request: QueuedRequest) -> None:
        self._ranks[request.rank].move_to_end(request.caller, last=False)

    def first(self) -> QueuedRequest:
        return next(iter(next(filter(None, self._ranks)).values()))[0]

    def last(self, *, by_bytes: bool) -> tuple[int, int, int, QueuedRequest]:
        """The ticket that would go last, after the figures that rank it against another line's."""
        lowest = next(filter(None, reversed(self._ranks)))
        weigh = _bytes_of if by_bytes else len
        return max((own[-1].rank, weigh(own), own[-1].number, own[-1]) for own in lowest.values())

    def remove(self, request: QueuedRequest, *, served: bool = False) -> None:
        self.length -= 1
        callers = self._ranks[request.rank]
        own = callers[request.caller]
        if own[-1] is request:  # as for every refusal, which a flood makes many of
            own.pop()
        else:
            own.remove(request)
        if not own:
            del callers[request.caller]
        elif served:
            callers.move_to_end(request.caller)


def _bytes_of(tickets: deque[QueuedRequest]) -> int:
    return sum(request.size_bytes for request in tickets)
