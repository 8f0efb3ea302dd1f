"""Which replica takes the next request, and whether any has room."""

from collections.abc import Iterable
from dataclasses import dataclass

from serve.wire import Endpoint, Route

# Without containerConcurrency, a new replica's room starts small and doubles up to what its
# engine can run. So siblings that are seconds behind still find a backlog to share, and no
# request waits long beside an idle GPU.
_FIRST_ROOM_TARGETS = 2
_FIRST_ROOM_LEAST = 8
_DOUBLING_WITH_SIBLINGS_S = 5.0
_DOUBLING_ALONE_S = 1.0
_MOST_DOUBLINGS = 20


@dataclass(slots=True, eq=False)
class Backend:
    """A replica as one gateway sees it."""

    endpoint: Endpoint
    doublings: float = _MOST_DOUBLINGS
    in_flight: int = 0
    paused_until_s: float = 0.0
    last_turn: int = 0

    def mature(self, elapsed_s: float, route: Route) -> None:
        doubling_s = _DOUBLING_WITH_SIBLINGS_S if route.starting else _DOUBLING_ALONE_S
        self.doublings = min(_MOST_DOUBLINGS, self.doublings + elapsed_s / doubling_s)

    def room(self, route: Route) -> float:
        if route.hard_limit:
            return min(route.hard_limit, self.endpoint.capacity)
        first = max(_FIRST_ROOM_LEAST, _FIRST_ROOM_TARGETS * route.target)
        return min(first * 2.0**self.doublings, self.endpoint.capacity)


def choose(backends: Iterable[Backend], route: Route, now_s: float) -> Backend | None:
    """The least loaded one with room; among equals, the one that has waited longest."""
    best = None
    for backend in backends:
        if best and (backend.in_flight, backend.last_turn) >= (best.in_flight, best.last_turn):
            continue
        if now_s >= backend.paused_until_s and backend.in_flight + 1 <= backend.room(route):
            best = backend
    return best
