"""One service's waiting requests and their replicas. It is given the time and does no I/O."""

import itertools
from operator import add

from serve.gateway.balancer import Backend, choose
from serve.gateway.fair_queue import FairQueue, QueuedRequest, WeightsId
from serve.gateway.meter import Meter
from serve.protocol import LoadCounters, Route

DEFAULT_MAX_WAITING = 1000
DEFAULT_MAX_WAITING_BYTES = 256 << 20


class QueueFull(Exception):
    pass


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
        # These pairs are the stable share and the canary's, indexed by `Ticket.canary`.
        self._lines, self._meters = (FairQueue(), FairQueue()), (Meter(now_s), Meter(now_s))
        self._resuming: dict[WeightsId, FairQueue] = {}
        self._numbers = itertools.count(1)
        self._matured_s = now_s
        self.waiting = self.running = self._waiting_bytes = self._canary_credit = 0
        self._assign_replicas()

    def update(self, route: Route, now_s: float) -> None:
        self._mature(now_s)
        self.route = route
        known = self._backends
        self._backends = {e.id: known.get(e.id) or Backend.new(e, route) for e in route.endpoints}
        for endpoint in route.endpoints:
            self._backends[endpoint.id].endpoint = endpoint
        self._growing = list(self._backends.values())
        self._assign_replicas()
        if not route.canary_percent:
            for request in list(self._lines[True]):
                self._stop_waiting(request, now_s)
                self._wait(request, now_s)
        self.dispatch(now_s)

    def enqueue(self, request: QueuedRequest, now_s: float) -> None:
        """Raises `QueueFull`. Otherwise `release` must follow, whatever becomes of the request."""
        request.number = next(self._numbers)
        canaries, self._canary_credit = divmod(self._canary_credit + self.route.canary_percent, 100)
        request.canary = bool(canaries)
        self._meters[request.canary].arrivals += 1
        if not self.waiting and (
            backend := self._choose(request, self._lines[request.canary], now_s)
        ):
            self._bind(request, backend, now_s)
            request.wake()
            return
        # Requests that were put back may hold the queue over its bounds.
        most = max(self._max_waiting, self.waiting)
        most_bytes = max(self._max_waiting_bytes, self._waiting_bytes)
        self._wait(request, now_s)
        self.dispatch(now_s)
        while request.waiting and (self.waiting > most or self._waiting_bytes > most_bytes):
            # The one that would go last makes room, so a flood cannot shut other callers out.
            last = max(
                line.last(by_bytes=self._waiting_bytes > most_bytes)
                for line in self._lines
                if line.length
            )[-1]
            self._meters[last.canary].refusals += 1
            self._stop_waiting(last, now_s)
            if last is request:
                raise QueueFull
            last.wake()

    def requeue(self, request: QueuedRequest, now_s: float) -> None:
        """Its replica did not take it: the request returns to the place it had."""
        assert request.backend
        self._mature(now_s)
        backend = request.backend
        self._unbind(request, now_s)
        backend.refused(now_s)
        if backend not in self._growing:
            self._growing.append(backend)
        self.rejoin(request, now_s)

    def withdraw(self, request: QueuedRequest, now_s: float) -> bool:
        """It failed on its replica. Whether another has room for it now; `rejoin` may follow."""
        request.failed_on = request.backend
        self._unbind(request, now_s)
        self.dispatch(now_s)
        backends = (
            self._successors(request.needs)
            if request.needs
            else self._lines[request.canary].backends
        )
        return any(b.has_room(now_s) for b in backends if b is not request.failed_on)

    def rejoin(self, request: QueuedRequest, now_s: float) -> None:
        self._wait(request, now_s).give_turn_back(request)
        self.dispatch(now_s)

    def record_failure(self, backend: Backend, now_s: float) -> None:
        """A request failed there through no fault of its own."""
        self._mature(now_s)
        backend.failed(now_s)
        if backend not in self._growing:
            self._growing.append(backend)

    def release(self, request: QueuedRequest, now_s: float, *, completed: bool) -> None:
        if request.waiting:
            self._stop_waiting(request, now_s)
        elif request.backend:
            if completed:
                meter = self._meters[request.canary]
                meter.completions += 1
                meter.service_seconds += now_s - request.bound_s
                request.backend.succeeded()
            self._unbind(request, now_s)
            self.dispatch(now_s)

    def dispatch(self, now_s: float) -> None:
        """Binds waiting requests. Room grows with time, so call it regularly."""
        if not self.waiting:
            return
        for line in (*self._resuming.values(), *self._lines):
            while line.length:
                request = line.first()
                backend = self._choose(request, line, now_s)
                if not backend and not line.unavailable_reason:
                    break
                self._stop_waiting(request, now_s, served=True)
                if backend:
                    self._bind(request, backend, now_s)
                else:
                    request.failure = line.unavailable_reason
                request.wake()

    def load(self, now_s: float) -> LoadCounters:
        stable, canary = self._meters[False].read(now_s), self.canary_load(now_s)
        return LoadCounters(*map(add, stable, canary)) if canary else stable

    def canary_load(self, now_s: float) -> LoadCounters | None:
        meter = self._meters[True]
        return meter.read(now_s) if meter.arrivals else None

    def _choose(self, request: QueuedRequest, line: FairQueue, now_s: float) -> Backend | None:
        if self._growing and now_s > self._matured_s:
            self._mature(now_s)
        return choose(
            line.backends, now_s, request.failed_on, request.prefix_hashes, request.size_bytes
        )

    def _assign_replicas(self) -> None:
        canary = self.route.canary_revision or None
        for is_canary, line in enumerate(self._lines):
            backends = self._backends.values()
            line.backends = [b for b in backends if (b.endpoint.revision == canary) == is_canary]
            line.unavailable_reason = "" if line.backends else self.route.failure
        for weights, line in self._resuming.items():
            self._assign_successors(line, weights)

    def _successors(self, weights: WeightsId) -> list[Backend]:
        backends = self._backends.values()
        return [b for b in backends if (b.endpoint.revision, b.endpoint.weights_digest) == weights]

    def _assign_successors(self, line: FairQueue, weights: WeightsId) -> None:
        line.backends = self._successors(weights)
        kin = any(b.endpoint.revision == weights.revision for b in self._backends.values())
        if line.backends:
            line.unavailable_reason = ""
        elif kin or weights.revision not in self.route.revisions:
            line.unavailable_reason = (
                "no other replica has the revision and weights that began this answer"
            )
        else:
            line.unavailable_reason = self.route.failure

    def _mature(self, now_s: float) -> None:
        since_s, self._matured_s = self._matured_s, now_s
        self._growing = [b for b in self._growing if b.grow(since_s, now_s, self.route)]

    def _wait(self, request: QueuedRequest, now_s: float) -> FairQueue:
        if not request.needs:
            request.canary = request.canary and self.route.canary_percent > 0
            line = self._lines[request.canary]
        else:
            line = self._resuming.setdefault(request.needs, FairQueue())
            self._assign_successors(line, request.needs)
        line.add(request)
        request.waiting = True
        self.waiting += 1
        self._waiting_bytes += request.size_bytes
        self._meters[request.canary].move(now_s, 0, 1)
        return line

    def _stop_waiting(self, request: QueuedRequest, now_s: float, *, served: bool = False) -> None:
        line = self._resuming[request.needs] if request.needs else self._lines[request.canary]
        line.remove(request, served=served)
        if request.needs and not line.length:
            del self._resuming[request.needs]
        request.waiting = False
        self.waiting -= 1
        self._waiting_bytes -= request.size_bytes
        self._meters[request.canary].move(now_s, 0, -1)

    def _bind(self, request: QueuedRequest, backend: Backend, now_s: float) -> None:
        backend.in_flight += 1
        request.pending_prefill_bytes = request.size_bytes * request.streams
        backend.pending_prefill_bytes += request.pending_prefill_bytes
        backend.last_turn = next(self._numbers)
        request.backend, request.bound_s = backend, now_s
        self.running += 1
        self._meters[request.canary].move(now_s, 1, 0)

    def _unbind(self, request: QueuedRequest, now_s: float) -> None:
        assert request.backend
        request.prefill_done()
        request.backend.in_flight -= 1
        request.backend = None
        self.running -= 1
        self._meters[request.canary].move(now_s, -1, 0)
