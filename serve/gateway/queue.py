"""Holds one service's requests until a replica has capacity, and counts the service's load.

A request is bound to a replica only when that replica can run it, so a replica that starts later
shares the backlog. The queue is given the time and does no I/O, so the simulator runs it too.
"""

import itertools
from operator import add

from serve.gateway.balancer import WARM_UP_S, Backend, pick_backend
from serve.gateway.fair_queue import PRIORITY_ORDER, FairQueue, QueuedRequest
from serve.gateway.retry_need import RetryNeed
from serve.gateway.traffic_share import CanaryTurns, TrafficShare
from serve.protocol import Endpoint, LoadCounters, Route

DEFAULT_MAX_WAITING = 1000
_HIGH_PRIORITY = PRIORITY_ORDER["high"]
_OTHER_ISOLATION_RETRY_S = 0.25


class QueueFull(Exception):
    """The request did not fit in the queue, or was evicted from it."""


class ServiceQueue:
    """Queues one service's requests and binds them to its replicas.

    A request enters by `enqueue` and leaves by `release`. In between, it goes back to waiting by
    `requeue` if its replica refused it, or by `release_failed` and `retry` if it failed there.
    """

    def __init__(self, route: Route, now_s: float, max_waiting: int = DEFAULT_MAX_WAITING) -> None:
        self.route = route
        self.waiting = 0
        self.running = 0
        self._max_waiting = max_waiting
        self._stable = TrafficShare(now_s)
        self._canary = TrafficShare(now_s)
        self._canary_turns = CanaryTurns()
        # Retries that not every replica can take wait apart, so that they hold up no others.
        self._retry_queues: dict[RetryNeed, FairQueue] = {}
        self._sequence = itertools.count(1)
        self._backends = {
            endpoint.id: Backend.at_full_limit(endpoint, route) for endpoint in route.endpoints
        }
        self._draining = {
            endpoint.id: Backend.at_full_limit(endpoint, route) for endpoint in route.draining
        }
        self._ramping: list[Backend] = []  # those whose concurrency limit may still rise
        self._ramped_s = now_s
        self._assign_backends()

    def update(self, route: Route, now_s: float) -> None:
        """Applies a changed route. Replicas that are new in it begin their slow start."""
        self._ramp_up(now_s)
        self.route = route
        previous = self._backends | self._draining

        def backend_of(endpoint: Endpoint) -> Backend:
            if not (backend := previous.get(endpoint.id)):
                backend = Backend.with_slow_start(endpoint, route)
                backend.warm_at_s = now_s + WARM_UP_S
            backend.update(endpoint, route)
            return backend

        self._backends = {endpoint.id: backend_of(endpoint) for endpoint in route.endpoints}
        self._draining = {endpoint.id: backend_of(endpoint) for endpoint in route.draining}
        self._ramping = [*self._backends.values(), *self._draining.values()]
        self._assign_backends()
        if not route.canary_percent:  # requests that waited for a canary move to the stable queue
            movable = [request for request in self._canary.queue if not request.chose_revision]
            for request in movable:
                self._stop_waiting(request, now_s)
                self._start_waiting(request, now_s)
        self.dispatch(now_s)

    def choose_share(self, request: QueuedRequest) -> None:
        """Decides whether a request is for the canary, unless that has been decided."""
        if self.route.canary_percent and not request.chose_revision and not request.has_share:
            request.canary = self._canary_turns.is_next(self.route.canary_percent)
            request.has_share = True

    def enqueue(self, request: QueuedRequest, now_s: float) -> None:
        """Binds a new request to a replica, or has it wait.

        Raises `QueueFull`. Otherwise `release` must follow, whatever becomes of the request.
        """
        request.number = next(self._sequence)
        self.choose_share(request)
        share = self._share_of(request)
        share.arrivals += 1
        may_pass = not self.waiting and not request.only_on
        if may_pass and (backend := self._pick(request, share.queue, now_s)):
            self._bind(request, backend, now_s)
            request.wake()
            return
        # Retried requests may already hold the queue over its bound; it must only not grow.
        max_waiting = max(self._max_waiting, self.waiting)
        self._start_waiting(request, now_s)
        self.dispatch(now_s)
        if request.waiting and self.waiting > max_waiting:
            # The request that would be served last goes, so a flood cannot shut others out.
            queues = [queue for queue in (self._stable.queue, self._canary.queue) if queue.length]
            candidates = (queue.eviction_candidate() for queue in queues)
            evicted = request if request.only_on else max(candidates).request
            self.refuse(evicted, now_s)
            if evicted is request:
                raise QueueFull

    def dispatch(self, now_s: float) -> None:
        """Binds waiting requests to replicas, and rejects those for which none will come.

        Limits rise and pauses end as time passes, so call it regularly.
        """
        if not self.waiting:
            return
        for queue in (*self._retry_queues.values(), self._stable.queue, self._canary.queue):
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

    def requeue_suspect(self, request: QueuedRequest, now_s: float) -> None:
        """Does the same for a suspect whose replica is isolating another gateway's."""
        backend = request.backend
        assert backend
        self._unbind(request, now_s)
        backend.isolating_until_s = now_s + _OTHER_ISOLATION_RETRY_S
        self.retry(request, now_s)

    def release_failed(self, request: QueuedRequest, now_s: float) -> None:
        """Takes a request off the replica on which it failed. `retry` may follow."""
        assert request.backend
        request.failed_on += (request.backend,)
        self._unbind(request, now_s)
        self.dispatch(now_s)

    def refuse(self, request: QueuedRequest, now_s: float) -> None:
        """Evicts a waiting request, as from a full queue."""
        self._share_of(request).refusals += 1
        self._stop_waiting(request, now_s)
        request.wake()

    def retry(self, request: QueuedRequest, now_s: float) -> None:
        """Has a request wait again, ahead of the other callers of its priority."""
        self._start_waiting(request, now_s).move_caller_to_front(request)
        self.dispatch(now_s)

    def record_failure(self, backend: Backend, now_s: float, *, is_dead: bool = False) -> None:
        """Counts a failure that was the replica's fault towards its outlier ejection."""
        self._start_ramping(backend, now_s)
        backend.record_failure(now_s, is_dead=is_dead)

    def load(self, now_s: float) -> LoadCounters:
        """Returns the service's load, the canary's share included."""
        stable, canary = self._stable.load(now_s), self.canary_load(now_s)
        return LoadCounters._make(map(add, stable, canary)) if canary else stable

    def canary_load(self, now_s: float) -> LoadCounters | None:
        """Returns the load that was meant for a canary, or None if there never was any."""
        return self._canary.load(now_s) if self._canary.arrivals else None

    def revision_for(self, request: QueuedRequest) -> str:
        """Returns the revision that is expected to answer a request that has no replica yet."""
        if backends := self._share_of(request).queue.backends:
            return backends[0].endpoint.revision
        return (
            self.route.canary_revision if request.canary else next(iter(self.route.revisions), "")
        )

    def _share_of(self, request: QueuedRequest) -> TrafficShare:
        return self._canary if request.canary else self._stable

    def _start_waiting(self, request: QueuedRequest, now_s: float) -> FairQueue:
        """Adds a request to the queue in which it belongs now, and returns that queue."""
        if need := RetryNeed.of(request):
            queue = self._retry_queues.setdefault(need, FairQueue())
            self._assign_retry_backends(queue, need)
        else:
            if not self.route.canary_percent and not request.chose_revision:
                request.canary = False
            queue = self._share_of(request).queue
        queue.add(request)
        request.waiting = True
        self.waiting += 1
        self._share_of(request).count(now_s, waiting=1)
        return queue

    def _stop_waiting(self, request: QueuedRequest, now_s: float, *, served: bool = False) -> None:
        share, need = self._share_of(request), RetryNeed.of(request)
        queue = self._retry_queues[need] if need else share.queue
        queue.remove(request, served=served)
        if need and not queue.length:
            del self._retry_queues[need]
        request.waiting = False
        self.waiting -= 1
        share.count(now_s, waiting=-1)

    def _pick(self, request: QueuedRequest, queue: FairQueue, now_s: float) -> Backend | None:
        if self._ramping and now_s > self._ramped_s:
            self._ramp_up(now_s)
        backend = _pick_among(queue.backends, request, now_s)
        if not backend and queue.draining:
            return _pick_among(queue.draining, request, now_s)
        return backend

    def _bind(self, request: QueuedRequest, backend: Backend, now_s: float) -> None:
        request.backend = backend
        request.bound_s = now_s
        backend.in_flight += 1
        backend.last_picked = request.picked = next(self._sequence)
        if request.isolation_s:
            backend.isolating_until_s = now_s + request.isolation_s
        if request.streams:  # only a stream shows when its prefill ends
            request.pending_prefill_bytes = request.size_bytes
            backend.pending_prefill_bytes += request.size_bytes
        self.running += 1
        self._share_of(request).count(now_s, running=1)

    def _unbind(self, request: QueuedRequest, now_s: float) -> None:
        assert request.backend
        request.prefill_done()
        if now_s < request.bound_s + request.isolation_s:
            request.backend.isolating_until_s = 0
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
        canary_failure = self.route.canary_failure if canary_revision else "it has no canary now"
        stable.unavailable_reason = "" if stable.backends else self.route.failure
        canary.unavailable_reason = "" if canary.backends else self.route.failure or canary_failure
        for need, queue in self._retry_queues.items():
            self._assign_retry_backends(queue, need)

    def _assign_retry_backends(self, queue: FairQueue, need: RetryNeed) -> None:
        share = self._canary if need.is_for_canary(self.route) else self._stable
        queue.backends, queue.draining, queue.unavailable_reason = need.candidates(
            self.route, self._backends, self._draining, share.queue
        )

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


def _pick_among(backends: list[Backend], request: QueuedRequest, now_s: float) -> Backend | None:
    if request.isolation_s:
        backends = [backend for backend in backends if now_s >= backend.isolating_until_s]
    return pick_backend(
        backends,
        now_s,
        request.failed_on,
        request.prefix_hashes,
        request.size_bytes,
        high_priority=request.priority == _HIGH_PRIORITY,
    )
