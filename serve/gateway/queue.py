"""One service's waiting requests and load counters. It is given the time and does no I/O."""

import heapq
import itertools
from collections.abc import Callable
from dataclasses import dataclass

from serve.gateway.balancer import Backend, choose
from serve.wire import Load, Route

DEFAULT_MAX_WAITING = 1000
DEFAULT_MAX_WAITING_BYTES = 256 << 20
# How long a replica that turned a request away is left alone, unless it finishes one first.
_PAUSE_S = 0.25


class QueueFull(Exception):
    pass


@dataclass(slots=True, eq=False)
class Ticket:
    """A request's place. `wake` is called when it is bound to a replica or turned away."""

    size_bytes: int
    wake: Callable[[], None]
    number: int = 0
    waiting: bool = False
    backend: Backend | None = None
    bound_s: float = 0.0
    failure: str = ""


class ServiceQueue:
    def __init__(
        self,
        route: Route,
        now_s: float,
        max_waiting: int = DEFAULT_MAX_WAITING,
        max_waiting_bytes: int = DEFAULT_MAX_WAITING_BYTES,
    ) -> None:
        self.route = route
        self._max_waiting, self._max_waiting_bytes = max_waiting, max_waiting_bytes
        self._backends = {e.id: Backend.known(e, route) for e in route.endpoints}
        self._growing: list[Backend] = []
        self._line: list[tuple[int, Ticket]] = []  # a heap; those who left are skipped
        self._numbers = itertools.count(1)
        self._clock_s = self._matured_s = now_s
        self.waiting = self.running = self._waiting_bytes = 0
        self._arrivals = self._refusals = self._completions = 0
        self._service_seconds = self._running_seconds = self._waiting_seconds = 0.0

    def update(self, route: Route, now_s: float) -> None:
        self._mature(now_s)
        self.route = route
        known = self._backends
        self._backends = {e.id: known.get(e.id) or Backend.new(e, route) for e in route.endpoints}
        for endpoint in route.endpoints:
            self._backends[endpoint.id].endpoint = endpoint
        self._growing = list(self._backends.values())
        self.dispatch(now_s)

    def arrive(self, ticket: Ticket, now_s: float) -> None:
        """Raises `QueueFull`. Otherwise `leave` must follow, whatever becomes of the request."""
        self._advance(now_s)
        self._arrivals += 1
        ticket.number = next(self._numbers)
        self._enter(ticket)
        self.dispatch(now_s)
        full = self.waiting > self._max_waiting or self._waiting_bytes > self._max_waiting_bytes
        if ticket.waiting and full:
            self._refusals += 1
            self.leave(ticket, now_s, completed=False)
            raise QueueFull

    def put_back(self, ticket: Ticket, now_s: float) -> None:
        """Its replica did not take it: the request returns to the place it had."""
        self._advance(now_s)
        assert ticket.backend
        self._mature(now_s)
        backend = ticket.backend
        self._unbind(ticket)
        backend.paused_until_s = now_s + _PAUSE_S
        backend.refused()
        if backend not in self._growing:
            self._growing.append(backend)
        self._enter(ticket)
        self.dispatch(now_s)

    def leave(self, ticket: Ticket, now_s: float, *, completed: bool) -> None:
        self._advance(now_s)
        if ticket.waiting:
            self._stop_waiting(ticket)
            if len(self._line) > 2 * self.waiting + 16:
                self._line = sorted(place for place in self._line if place[1].waiting)
        elif ticket.backend:
            if completed:
                self._completions += 1
                self._service_seconds += now_s - ticket.bound_s
                ticket.backend.paused_until_s = 0.0
            self._unbind(ticket)
            self.dispatch(now_s)

    def dispatch(self, now_s: float) -> None:
        """Binds waiting requests, oldest first. Room grows with time, so call it regularly."""
        self._advance(now_s)
        if self.waiting and self._growing:
            self._mature(now_s)
        while self.waiting:
            backend = choose(self._backends.values(), now_s)
            if not backend and (self._backends or not self.route.failure):
                return
            while not (ticket := heapq.heappop(self._line)[1]).waiting:
                pass
            self._stop_waiting(ticket)
            if backend:
                backend.in_flight += 1
                backend.last_turn = next(self._numbers)
                ticket.backend, ticket.bound_s = backend, now_s
                self.running += 1
            else:
                ticket.failure = self.route.failure
            ticket.wake()

    def load(self, now_s: float) -> Load:
        self._advance(now_s)
        return Load(
            self._arrivals,
            self._refusals,
            self._completions,
            self._service_seconds,
            self._running_seconds,
            self._waiting_seconds,
            self.running,
            self.waiting,
        )

    def _advance(self, now_s: float) -> None:
        elapsed_s, self._clock_s = now_s - self._clock_s, now_s
        self._running_seconds += self.running * elapsed_s
        self._waiting_seconds += self.waiting * elapsed_s

    def _mature(self, now_s: float) -> None:
        elapsed_s, self._matured_s = now_s - self._matured_s, now_s
        self._growing = [b for b in self._growing if b.grow(elapsed_s, self.route)]

    def _enter(self, ticket: Ticket) -> None:
        heapq.heappush(self._line, (ticket.number, ticket))
        ticket.waiting = True
        self.waiting += 1
        self._waiting_bytes += ticket.size_bytes

    def _stop_waiting(self, ticket: Ticket) -> None:
        ticket.waiting = False
        self.waiting -= 1
        self._waiting_bytes -= ticket.size_bytes

    def _unbind(self, ticket: Ticket) -> None:
        assert ticket.backend
        ticket.backend.in_flight -= 1
        ticket.backend = None
        self.running -= 1
