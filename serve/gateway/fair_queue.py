"""The order in which waiting requests go: by priority, and within one, callers take turns."""

from bisect import insort
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from serve.gateway.balancer import Backend
from serve.protocol import Priority

RANKS: dict[Priority, int] = {"high": 0, "normal": 1, "low": 2}


class Weights(NamedTuple):
    """What two replicas must share for one to continue the other's answer."""

    revision: str
    digest: str


@dataclass(slots=True, eq=False)
class Ticket:
    """A request's place. `wake` is called when it is bound to a replica or turned away."""

    size_bytes: int
    wake: Callable[[], None]
    caller: str = ""
    rank: int = RANKS["normal"]
    affinities: tuple[int, ...] = ()
    streams: bool = False
    number: int = 0
    unread_bytes: int = 0
    canary: bool = False
    waiting: bool = False
    backend: Backend | None = None
    bound_s: float = 0.0
    failed_on: Backend | None = None
    needs: Weights | None = None  # set once its answer has begun
    failure: str = ""  # why it was turned away; empty if that was to make room

    def was_read(self) -> None:
        """Its replica has no more of its prompt to get through."""
        if self.backend:
            self.backend.unread_bytes -= self.unread_bytes
        self.unread_bytes = 0


class Line:
    """The requests that wait for one set of replicas."""

    def __init__(self) -> None:
        self.length = 0
        self.backends: list[Backend] = []
        self.dead_end = ""  # why none of them will ever be served
        self._ranks: list[OrderedDict[str, deque[Ticket]]] = [OrderedDict() for _ in RANKS]

    def __iter__(self) -> Iterator[Ticket]:
        return (ticket for callers in self._ranks for own in callers.values() for ticket in own)

    def add(self, ticket: Ticket) -> None:
        self.length += 1
        callers = self._ranks[ticket.rank]
        if not (own := callers.get(ticket.caller)):
            callers[ticket.caller] = deque([ticket])
        elif own[-1].number < ticket.number:
            own.append(ticket)
        else:
            insort(own, ticket, key=lambda other: other.number)

    def give_turn_back(self, ticket: Ticket) -> None:
        self._ranks[ticket.rank].move_to_end(ticket.caller, last=False)

    def first(self) -> Ticket:
        return next(iter(next(filter(None, self._ranks)).values()))[0]

    def last(self, *, by_bytes: bool) -> tuple[int, int, int, Ticket]:
        """The ticket that would go last, after the figures that rank it against another line's."""
        lowest = next(filter(None, reversed(self._ranks)))
        weigh = _bytes_of if by_bytes else len
        return max((own[-1].rank, weigh(own), own[-1].number, own[-1]) for own in lowest.values())

    def remove(self, ticket: Ticket, *, served: bool = False) -> None:
        self.length -= 1
        callers = self._ranks[ticket.rank]
        own = callers[ticket.caller]
        if own[-1] is ticket:  # as for every refusal, which a flood makes many of
            own.pop()
        else:
            own.remove(ticket)
        if not own:
            del callers[ticket.caller]
        elif served:
            callers.move_to_end(ticket.caller)


def _bytes_of(tickets: deque[Ticket]) -> int:
    return sum(ticket.size_bytes for ticket in tickets)
