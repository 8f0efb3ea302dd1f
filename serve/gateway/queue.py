"""Holds one service's requests until a replica has capacity, and counts the service's load.

A request is bound to a replica only when that replica can run it, so a replica that starts later
shares the backlog. The queue is given the time and does no I/O, so the simulator runs it too.
"""

import itertools
from dataclasses import dataclass, field
from operator import add

from serve.gateway.balancer import Backend, pick_backend
from serve.gateway.fair_queue import FairQueue, QueuedRequest, WeightsId
from serve.protocol import LoadCounters, Route

DEFAULT_MAX_WAITING = 1000
DEFAULT_MAX_WAITING_BYTES = 256 << 20


class QueueFull(Exception):
    """The request did not fit in the queue, or was evicted from it."""


@dataclass(slots=True)
class _TrafficShare:
    """The stable revision's or the canary's share of a service: its queue and its load counters."""

    updated_s: float
    queue: FairQueue = field(default_factory=FairQueue)
    arrivals: int = 0
    refusals: int = 0
    failures: int = 0
    completions: int = 0
    service_seconds: float = 0.0
    running_seconds: float = 0.0
    waiting_seconds: float = 0.0
    running: int = 0
    waiting: int = 0

    def count(self, now_s: float, *, running: int = 0, waiting: int = 0) -> None:
        """Adds the request-seconds since the last call, then changes the gauges by these amounts.

        The autoscaler thus sees even a request that came and went between two of its readings.
        """
        elapsed_s = now_s - self.updated_s
        self.updated_s = now_s
        self.running_seconds += self.running * elapsed_s
        self.waiting_seconds += self.waiting * elapsed_s
        self.running += running
        self.waiting += waiting

    def load(self, now_s: float) -> LoadCounters:
        self.count(now_s)
        return LoadCounters(
            arrivals=self.arrivals,
            refusals=self.refusals,
            failures=self.failures,
            completions=self.completions,
            service_seconds=self.service_seconds,
            running_seconds=self.running_seconds,
            waiting_seconds=self.waiting_seconds,
            running=self.running,
            waiting=self.waiting,
        )


class ServiceQueue:
    """Queues one service's requests and binds them to its replicas.

    A request enters by `enqueue` and leaves by `release`. In between, it goes back to waiting by
    `requeue` if its replica refused it, or by `release_failed` and `retry` if it failed there.
    """

    def __init__(
        self,
        route: Route,
        now_s: float,
        max_waiting: int = DEFAULT_MAX_WAITING,
        max_waiting_bytes: int = DEFAULT_MAX_WAITING_BYTES,
    ) -> None:
        self.route = route
        self.waiting = 0
        self.running = 0
        self._waiting_bytes = 0
        self._max_waiting = max_waiting
        self._max_waiting_bytes = max_waiting_bytes
        self._stable = _TrafficShare(now_s)
        self._canary = _TrafficShare(now_s)
        self._canary_credit = 0  # in percent of a request
        # Streams to resume wait apart, by the weights that they need, so they hold up no others.
        self._resume_queues: dict[WeightsId, FairQueue] = {}
        self._sequence = itertools.count(1)
        self._backends = {
            endpoint.id: Backend.at_full_limit(endpoint, route) for endpoint in route.endpoints
        }
        self._ramping: list[Backend] = []  # those whose concurrency limit may still rise
        self._ramped_s = now_s
        self._assign_backends()

    def update(self, route: Route, now_s: float) -> None:
        """Applies a changed route. Replicas that are new in it begin their slow start."""
        self._ramp_up(now_s)
        self.route = route
        previous, self._backends = self._backends, {}
        for endpoint in route.endpoints:
            backend = previous.get(endpoint.id) or Backend.with_slow_start(endpoint, route)
            backend.endpoint = endpoint
            self._backends[endpoint.id] = backend
        self._ramping = list(self._backends.values())
        self._assign_backends()
        if not route.canary_percent:  # requests that waited for a canary move to the stable queue
            for request in list(self._canary.queue):
                self._stop_waiting(request, now_s)
                self._start_waiting(request, now_s)
        self.dispatch(now_s)

    def enqueue(self, request: QueuedRequest, now_s: float) -> None:
        """Binds a new request to a replica, or has it wait.

        Raises `QueueFull`. Otherwise `release` must follow, whatever becomes of the request.
        """
        request.number = next(self._sequence)
        self._canary_credit += self.route.canary_percent
        request.canary = self._canary_credit >= 100
        self._canary_credit %= 100
        share = self._share_of(request)
        share.arrivals += 1
        if not self.waiting and (backend := self._pick(request, share.queue, now_s)):
            self._bind(request, backend, now_s)
            request.wake()
            return
        # Retried requests may already hold the queue over its bounds; it must only not grow.
        max_waiting = max(self._max_waiting, self.waiting)
        max_bytes = max(self._max_waiting_bytes, self._waiting_bytes)
        self._start_waiting(request, now_s)
        self.dispatch(now_s)
        while request.waiting and (self.waiting > max_waiting or self._waiting_bytes > max_bytes):
            evicted = self._evict(now_s, by_bytes=self._waiting_bytes > max_bytes)
            if evicted is request:
                raise QueueFull
            evicted.wake()

    def dispatch(self, now_s: float) -> None:
        """Binds waiting requests to replicas, and rejects those for which none will come.

        Limits rise and pauses end as time passes, so call it regularly.
        """
        if not self.waiting:
            return
        for queue in (*self._resume_queues.values(), self._stable.queue, self._canary.queue):
            while queue.length:
                request = queue.peek()
                backend = self._pick(request, queue, now_s)
                if not backend and not queue.unavailable_reason:
                    break
                self._stop_waiting(request, now_s, served=True)
                if backend:
                    self._bind(request, backend, now_s)
                else:
                    request.failure = queue.unavailable_reason
                request.wake()

    def release(self, request: QueuedRequest, now_s: float, *, completed: bool) -> None:
        """Ends a request, whether it is waiting, running or neither."""
        if request.waiting:
            self._stop_waiting(request, now_s)
            self.count_failure(request)
        elif request.backend:
            if completed:
                share = self._share_of(request)
                share.completions += 1
                share.service_seconds += now_s - request.bound_s
                request.backend.record_success()
            self._unbind(request, now_s)
            self.dispatch(now_s)

    def count_failure(self, request: QueuedRequest) -> None:
        """Counts a request that the service did not answer, unless it has been counted."""
        if not request.counted_as_failure:
            request.counted_as_failure = True
            self._share_of(request).failures += 1

    def requeue(self, request: QueuedRequest, now_s: float) -> None:
        """Returns a request that its replica refused to the position that it had."""
        backend = request.backend
        assert backend
        self._start_ramping(backend, now_s)
        self._unbind(request, now_s)
        backend.record_refusal(now_s)
        self.retry(request, now_s)

    def release_failed(self, request: QueuedRequest, now_s: float) -> None:
        """Takes a request off the replica on which it failed. `retry` may follow."""
        request.failed_on = request.backend
        self._unbind(request, now_s)
        self.dispatch(now_s)

    def has_other_backend(self, request: QueuedRequest, now_s: float) -> bool:
        """Returns whether a replica other than the one it failed on could run the request now."""
        if request.resume_on:
            backends = self._backends_with(request.resume_on)
        else:
            backends = self._share_of(request).queue.backends
        return any(
            backend is not request.failed_on and backend.has_capacity(now_s) for backend in backends
        )

    def retry(self, request: QueuedRequest, now_s: float) -> None:
        """Has a request wait again, ahead of the other callers of its priority."""
        self._start_waiting(request, now_s).move_caller_to_front(request)
        self.dispatch(now_s)

    def record_failure(self, backend: Backend, now_s: float) -> None:
        """Counts a failure that was the replica's fault towards its outlier ejection."""
        self._start_ramping(backend, now_s)
        backend.record_failure(now_s)

    def load(self, now_s: float) -> LoadCounters:
        """Returns the service's load, the canary's share included."""
        stable, canary = self._stable.load(now_s), self.canary_load(now_s)
        return LoadCounters._make(map(add, stable, canary)) if canary else stable

    def canary_load(self, now_s: float) -> LoadCounters | None:
        """Returns the load that was meant for a canary, or None if there never was any."""
        return self._canary.load(now_s) if self._canary.arrivals else None

    def _share_of(self, request: QueuedRequest) -> _TrafficShare:
        return self._canary if request.canary else self._stable

    def _evict(self, now_s: float, *, by_bytes: bool) -> QueuedRequest:
        """Evicts the request that would be served last, so a flood cannot shut others out."""
        queues = [queue for queue in (self._stable.queue, self._canary.queue) if queue.length]
        request = max(queue.eviction_candidate(by_bytes=by_bytes) for queue in queues).request
        self._share_of(request).refusals += 1
        self._stop_waiting(request, now_s)
        return request

    def _start_waiting(self, request: QueuedRequest, now_s: float) -> FairQueue:
        """Adds a request to the queue in which it belongs now, and returns that queue."""
        if request.resume_on:
            queue = self._resume_queues.setdefault(request.resume_on, FairQueue())
            self._assign_resume_backends(queue, request.resume_on)
        else:
            if not self.route.canary_percent:
                request.canary = False
            queue = self._share_of(request).queue
        queue.add(request)
        request.waiting = True
        self.waiting += 1
        self._waiting_bytes += request.size_bytes
        self._share_of(request).count(now_s, waiting=1)
        return queue

    def _stop_waiting(self, request: QueuedRequest, now_s: float, *, served: bool = False) -> None:
        share = self._share_of(request)
        queue = self._resume_queues[request.resume_on] if request.resume_on else share.queue
        queue.remove(request, served=served)
        if request.resume_on and not queue.length:
            del self._resume_queues[request.resume_on]
        request.waiting = False
        self.waiting -= 1
        self._waiting_bytes -= request.size_bytes
        share.count(now_s, waiting=-1)

    def _pick(self, request: QueuedRequest, queue: FairQueue, now_s: float) -> Backend | None:
        if self._ramping and now_s > self._ramped_s:
            self._ramp_up(now_s)
        return pick_backend(
            queue.backends, now_s, request.failed_on, request.prefix_hashes, request.size_bytes
        )

    def _bind(self, request: QueuedRequest, backend: Backend, now_s: float) -> None:
        request.backend = backend
        request.bound_s = now_s
        backend.in_flight += 1
        backend.last_picked = next(self._sequence)
        if request.streams:  # only a stream shows when its prefill ends
            request.pending_prefill_bytes = request.size_bytes
            backend.pending_prefill_bytes += request.size_bytes
        self.running += 1
        self._share_of(request).count(now_s, running=1)

    def _unbind(self, request: QueuedRequest, now_s: float) -> None:
        assert request.backend
        request.prefill_done()
        request.backend.in_flight -= 1
        request.backend = None
        self.running -= 1
        self._share_of(request).count(now_s, running=-1)

    def _assign_backends(self) -> None:
        """Tells each queue which replicas may serve it."""
        stable, canary = self._stable.queue, self._canary.queue
        stable.backends, canary.backends = [], []
        canary_revision = self.route.canary_revision
        for backend in self._backends.values():
            if canary_revision and backend.endpoint.revision == canary_revision:
                canary.backends.append(backend)
            else:
                stable.backends.append(backend)
        for queue in (stable, canary):
            queue.unavailable_reason = "" if queue.backends else self.route.failure
        for weights, queue in self._resume_queues.items():
            self._assign_resume_backends(queue, weights)

    def _assign_resume_backends(self, queue: FairQueue, weights: WeightsId) -> None:
        """Tells a queue of streams which replicas can resume them, or why none ever will."""
        queue.backends = self._backends_with(weights)
        if queue.backends:
            queue.unavailable_reason = ""
            return
        weights_changed = any(
            backend.endpoint.revision == weights.revision for backend in self._backends.values()
        )
        if weights_changed or weights.revision not in self.route.revisions:
            queue.unavailable_reason = (
                "no other replica has the revision and weights that began this answer"
            )
        else:
            queue.unavailable_reason = self.route.failure

    def _backends_with(self, weights: WeightsId) -> list[Backend]:
        backends = self._backends.values()
        return [
            backend for backend in backends if WeightsId.from_endpoint(backend.endpoint) == weights
        ]

    def _start_ramping(self, backend: Backend, now_s: float) -> None:
        """Lets a replica's limit, which is about to be lowered, rise again from now on."""
        self._ramp_up(now_s)
        if backend not in self._ramping:
            self._ramping.append(backend)

    def _ramp_up(self, now_s: float) -> None:
        """Brings the concurrency limits up to date."""
        since_s, self._ramped_s = self._ramped_s, now_s
        self._ramping = [
            backend for backend in self._ramping if backend.ramp_up(since_s, now_s, self.route)
        ]
