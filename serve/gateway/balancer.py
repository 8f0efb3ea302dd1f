"""Which replica takes the next request, and whether any has room."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from serve.api.prefixes import stable_hash
from serve.protocol import Endpoint, Route

# Without containerConcurrency, a new replica's room starts small and doubles up to what its
# engine can run. So siblings that are seconds behind still find a backlog to share, and no
# request waits long beside an idle GPU.
_FIRST_ROOM_TARGETS = 2
_FIRST_ROOM_LEAST = 8
_DOUBLING_WITH_SIBLINGS_S = 5.0
_DOUBLING_ALONE_S = 1.0
# After a refusal the room is what the replica had then, and grows again by this share a second.
# Otherwise the whole queue would be sent to it, and refused, at every retry.
_RECOVERY_PER_S = 0.5
# How long a replica that turned a request away is left alone, unless it finishes one first.
_PAUSE_S = 0.25
# One that fails this many in a row is taken out, for twice as long each time that it fails again.
_FAILURES_TO_REST = 3
_FIRST_REST_S, _LONGEST_REST_S = 2.0, 30.0
# A replica is too busy to be worth its cache once it runs this much more than the others' mean,
_BUSY_FACTOR, _BUSY_EXTRA = 1.25, 2
# or has this much more prompt text to read than the freest, counted in the request's own size.
_BACKLOG_FACTOR, _BACKLOG_EXTRA_BYTES = 2, 16 << 10
_MIX, _MASK = 0x9E3779B97F4A7C15, 2**64 - 1


@dataclass(slots=True, eq=False)
class Backend:
    """A replica as one gateway sees it."""

    endpoint: Endpoint
    room: float
    young: bool = False
    in_flight: int = 0
    pending_prefill_bytes: int = 0  # of the streams that have not had their first token
    paused_until_s: float = 0.0
    last_turn: int = 0
    failures: int = 0
    rests_until_s: float = 0.0
    seed: int = field(init=False)

    def __post_init__(self) -> None:
        self.seed = stable_hash(self.endpoint.id)

    @classmethod
    def known(cls, endpoint: Endpoint, route: Route) -> "Backend":
        return cls(endpoint, _full_room(endpoint, route))

    @classmethod
    def new(cls, endpoint: Endpoint, route: Route) -> "Backend":
        first = route.hard_limit or max(_FIRST_ROOM_LEAST, _FIRST_ROOM_TARGETS * route.target)
        return cls(endpoint, min(first, _full_room(endpoint, route)), young=True)

    def has_room(self, now_s: float) -> bool:
        return self.in_flight + 1 <= self.room and now_s >= self.paused_until_s

    def refused(self, now_s: float) -> None:
        self.room, self.young = min(self.room, self.in_flight + 1), False
        self.paused_until_s = max(self.paused_until_s, now_s + _PAUSE_S)

    def failed(self, now_s: float) -> None:
        if now_s < self.rests_until_s:  # requests that fail together count once
            return
        self.failures += 1
        if (relapses := self.failures - _FAILURES_TO_REST) >= 0:
            rest_s = min(_FIRST_REST_S * 2 ** min(relapses, 10), _LONGEST_REST_S)
            self.paused_until_s = self.rests_until_s = now_s + rest_s
            self.room, self.young = 1, False  # it comes back on trial

    def succeeded(self) -> None:
        self.failures = 0
        self.paused_until_s = self.rests_until_s = 0.0

    def grow(self, since_s: float, now_s: float, route: Route) -> bool:
        """Whether there is more growing to do."""
        elapsed_s = max(0.0, now_s - max(since_s, self.rests_until_s))
        if self.young:
            doubling_s = _DOUBLING_WITH_SIBLINGS_S if route.starting else _DOUBLING_ALONE_S
            grown = self.room * 2 ** min(elapsed_s / doubling_s, 30)
        else:
            grown = self.room + elapsed_s * max(1, self.room * _RECOVERY_PER_S)
        full = _full_room(self.endpoint, route)
        self.room = min(grown, full)
        return grown < full


def _full_room(endpoint: Endpoint, route: Route) -> int:
    return min(route.hard_limit or endpoint.capacity, endpoint.capacity)


def choose(
    backends: Sequence[Backend],
    now_s: float,
    failed_on: Backend | None,
    prefix_hashes: Sequence[int],
    size_bytes: int,
) -> Backend | None:
    """One with room: the request's home if that is not busy, and else the least loaded."""
    roomy = [backend for backend in backends if backend.has_room(now_s)]
    if failed_on in roomy and len(roomy) > 1:
        roomy.remove(failed_on)
    if len(roomy) < 2:
        return roomy[0] if roomy else None
    if prefix_hashes:
        calm = _calm(roomy, size_bytes)
        # A system prompt has one home. Its overflow goes by conversation, so that stays put too.
        for affinity in prefix_hashes[:-1]:
            if (home := _home(backends, affinity)) in calm:
                return home
        return _home(calm, prefix_hashes[-1])
    return min(roomy, key=_load_then_turn)


_load_then_turn = attrgetter("in_flight", "last_turn")


def _calm(backends: Sequence[Backend], size_bytes: int) -> list[Backend]:
    total, others = sum(backend.in_flight for backend in backends), len(backends) - 1
    calm = [
        b
        for b in backends
        if b.in_flight <= _BUSY_FACTOR * (total - b.in_flight) / others + _BUSY_EXTRA
    ]
    most_bytes = min(b.pending_prefill_bytes for b in calm) + _BACKLOG_FACTOR * size_bytes
    return [b for b in calm if b.pending_prefill_bytes <= most_bytes + _BACKLOG_EXTRA_BYTES]


def _home(backends: Sequence[Backend], affinity: int) -> Backend:
    """Rendezvous hashing: a replica that comes or goes moves only its own share."""

    def score(backend: Backend) -> int:
        mixed = (affinity ^ backend.seed) * _MIX & _MASK
        return (mixed ^ mixed >> 32) * _MIX & _MASK

    return max(backends, key=score)
