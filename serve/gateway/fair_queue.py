"""Orders waiting requests by priority, and by fair queueing among the callers of one priority.

A caller is an API key. Callers are served round robin and each caller's requests in the order of
their arrival, so a caller that floods a service does not hold the others up.
"""

from bisect import insort
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from serve.gateway.balancer import Backend
from serve.protocol import Endpoint, Priority

PRIORITY_ORDER: dict[Priority, int] = {"high": 0, "normal": 1, "low": 2}


class ModelId(NamedTuple):
    """What began a stream, which decides the replicas that can resume it."""

    revision: str
    weights_digest: str
    model_digest: str  # empty from a replica of the first release

    @classmethod
    def from_endpoint(cls, endpoint: Endpoint) -> "ModelId":
        return cls(endpoint.revision, endpoint.weights_digest, endpoint.model_digest)

    def can_resume_on(self, endpoint: Endpoint) -> bool:
        if self.model_digest and endpoint.model_digest:
            return self.model_digest == endpoint.model_digest
        return (self.revision, self.weights_digest) == (endpoint.revision, endpoint.weights_digest)


@dataclass(slots=True, eq=False)
class QueuedRequest:
    """A request as the queue sees it, while it waits and while it runs on a replica."""

    size_bytes: int
    wake: Callable[[], None] = lambda: None  # called when it is bound to a replica or rejected
    caller: str = ""
    priority: int = PRIORITY_ORDER["normal"]  # the lowest number goes first
    prefix_hashes: tuple[int, ...] = ()
    streams: bool = False
    resume_on: ModelId | None = None  # set when a replica fails in the middle of its stream
    only_on: str = ""  # the id of the replica that stores a response which it refers to
    chose_revision: bool = False  # its caller did, and so has set `canary`
    isolation_s: float = 0.0  # set while it is suspected of a crash; see poison.py
    canary: bool = False  # the queue sets it, unless its caller has

    # The queue sets the rest.
    number: int = 0  # in the order of arrival
    has_share: bool = False  # whether `canary` has been decided
    counted_as_failure: bool = False
    waiting: bool = False
    backend: Backend | None = None
    bound_s: float = 0.0  # when it was given its backend
    picked: int = 0  # its backend's `last_picked` then
    pending_prefill_bytes: int = 0  # its part of its backend's
    failed_on: tuple[Backend, ...] = ()
    failure: str = ""  # why it was rejected; empty if it was evicted from a full queue

    def prefill_done(self) -> None:
        """Stops counting its prompt as work that its replica has yet to do."""
        if self.backend:
            self.backend.pending_prefill_bytes -= self.pending_prefill_bytes
        self.pending_prefill_bytes = 0


class EvictionCandidate(NamedTuple):
    """A caller's newest request. Of several candidates, the one that compares greatest goes."""

    priority: int
    caller_backlog: int
    number: int  # unique, so requests themselves are never compared
    request: QueuedRequest


class FairQueue:
    """The requests that wait for one set of replicas."""

    def __init__(self) -> None:
        self.length = 0
        self.backends: list[Backend] = []
        self.draining: list[Backend] = []  # used only when none of the others has capacity
        self.unavailable_reason = ""  # set if no replica will come; requests are failed with it
        # For each priority, every caller's backlog, in the order in which callers will be served.
        self._priorities: list[OrderedDict[str, deque[QueuedRequest]]] = [
            OrderedDict() for _ in PRIORITY_ORDER
        ]

    def __iter__(self) -> Iterator[QueuedRequest]:
        for callers in self._priorities:
            for backlog in callers.values():
                yield from backlog

    def add(self, request: QueuedRequest) -> None:
        """Adds a request to its caller's backlog. One that returns gets its old position back."""
        self.length += 1
        callers = self._priorities[request.priority]
        backlog = callers.get(request.caller)
        if not backlog:
            callers[request.caller] = deque([request])
        elif backlog[-1].number < request.number:
            backlog.append(request)
        else:
            insort(backlog, request, key=lambda other: other.number)

    def move_caller_to_front(self, request: QueuedRequest) -> None:
        self._priorities[request.priority].move_to_end(request.caller, last=False)

    def peek(self) -> QueuedRequest:
        """Returns the request to serve next. The queue must not be empty."""
        highest = next(filter(None, self._priorities))
        next_backlog = next(iter(highest.values()))
        return next_backlog[0]

    def eviction_candidate(self) -> EvictionCandidate:
        """Returns the newest request of the lowest priority's caller with the largest backlog."""
        lowest = next(filter(None, reversed(self._priorities)))
        candidates = []
        for backlog in lowest.values():
            newest = backlog[-1]
            candidates.append(
                EvictionCandidate(newest.priority, len(backlog), newest.number, newest)
            )
        return max(candidates)

    def remove(self, request: QueuedRequest, *, served: bool = False) -> None:
        """Removes a request. If it was `served`, its caller goes behind the others."""
        self.length -= 1
        callers = self._priorities[request.priority]
        backlog = callers[request.caller]
        if backlog[-1] is request:  # spares a search at every eviction, of which a flood has many
            backlog.pop()
        else:
            backlog.remove(request)
        if not backlog:
            del callers[request.caller]
        elif served:
            callers.move_to_end(request.caller)
