"""Tells a request that kills replicas from one whose replica died under it.

When an engine crashes, all its requests fail together, and any of them may be the cause. So the
likeliest are *isolated*: each is retried on a replica that is trying no other suspect. The one
under which a second engine crashes is poison, and the others go on.

A replica that exits without a word has most often been killed from outside. That counts against a
request only if it happens again at the same point of the request's run.
"""

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

# A suspect stays isolated for this multiple of the time after which the engine crashed, and more.
_ISOLATION_FACTOR = 1.5
_ISOLATION_SLACK_S = 1.0
# The suspects of one crash wait for each other, so only as many are isolated as fit in this time.
_MAX_ISOLATION_S = 30.0
_SAME_CRASH_S = 2.0  # failures on one replica within this time have one cause
SUDDEN_EXIT_S = 0.25  # a replica that exits this soon after a request's arrival may be its victim
# Two attempts failed at the same point if their run times are this near.
_SAME_POINT_SHARE = 0.2
_SAME_POINT_SLACK_S = 0.05

_MAX_ERRORS = 4  # server errors of replicas that live on; each is tried once, and one alone twice
_MAX_CRASHES = 4
_MAX_FAILURES = 10

QUARANTINE_S = 600.0
_MAX_QUARANTINED = 1000


class Fault(Enum):
    """What became of the replica on which an attempt failed."""

    ERROR = auto()  # it answered with a server error, and lives
    DISCONNECT = auto()  # it lives or is frozen, and only the connection was lost
    EXIT = auto()  # it is gone, and said nothing
    CRASH = auto()  # its engine died


@dataclass(slots=True, eq=False)
class FailedAttempt:
    """One attempt of a request that failed on its replica."""

    at_s: float
    run_s: float
    had_output: bool
    was_newest: bool  # this gateway had sent the replica no request after it
    was_isolated: bool
    previous: "FailedAttempt | None"  # of the same request
    fault: Fault = Fault.DISCONNECT  # until the replica has been asked

    @property
    def repeats(self) -> bool:
        """Whether it failed at the same point of its run as the attempt before it."""
        if not self.previous:
            return False
        shorter_s, longer_s = sorted((self.run_s, self.previous.run_s))
        return longer_s - shorter_s <= _SAME_POINT_SHARE * longer_s + _SAME_POINT_SLACK_S

    @property
    def is_sudden_exit(self) -> bool:
        return self.fault is Fault.EXIT and self.was_newest and self.run_s <= SUDDEN_EXIT_S

    def history(self) -> list[Fault]:
        """Returns the faults of the request's attempts, up to and including this one."""
        return [*(self.previous.history() if self.previous else ()), self.fault]


def is_poison(attempt: FailedAttempt, on_replica: Iterable[FailedAttempt]) -> bool:
    """Returns whether a request is what killed its replica, given all that have failed there."""
    previous = attempt.previous
    if not previous:
        return False
    if attempt.fault is Fault.CRASH:
        # A suspect that was too unlikely to be isolated may be the cause after all.
        others_repeat = any(other.repeats for other in _bystanders(attempt, on_replica))
        return attempt.was_isolated and (attempt.repeats or not others_repeat)
    if attempt.is_sudden_exit and previous.is_sudden_exit:
        return True
    return attempt.history()[-3:] == [Fault.EXIT] * 3 and attempt.repeats and previous.repeats


def isolation_s(attempt: FailedAttempt, on_replica: Iterable[FailedAttempt]) -> float:
    """Returns for how long a request's next attempt is to be isolated, or 0 if it need not be."""
    if attempt.fault is not Fault.CRASH:
        return 0
    others = _bystanders(attempt, on_replica)
    if any(other.was_isolated and is_poison(other, [attempt, *others]) for other in others):
        return 0
    likelier = [other for other in others if _innocence(other) < _innocence(attempt)]
    if likelier and sum(map(_isolation_s, [attempt, *likelier])) > _MAX_ISOLATION_S:
        return 0
    return _isolation_s(attempt)


def has_retries_left(attempt: FailedAttempt, replicas: int) -> bool:
    """Returns whether a request that is not known to be poison is tried again."""
    faults = attempt.history()
    return (
        len(faults) < _MAX_FAILURES
        and faults.count(Fault.CRASH) < _MAX_CRASHES
        and faults.count(Fault.ERROR) < max(2, min(_MAX_ERRORS, replicas))
    )


def _bystanders(
    attempt: FailedAttempt, on_replica: Iterable[FailedAttempt]
) -> Sequence[FailedAttempt]:
    return [
        other
        for other in on_replica
        if other is not attempt and abs(other.at_s - attempt.at_s) <= _SAME_CRASH_S
    ]


def _innocence(attempt: FailedAttempt) -> tuple[bool, bool, float]:
    """Sorts the likeliest cause of a crash first. Most crashes come in a new request's prefill."""
    return not attempt.repeats, attempt.had_output, attempt.run_s


def _isolation_s(attempt: FailedAttempt) -> float:
    return _ISOLATION_FACTOR * attempt.run_s + _ISOLATION_SLACK_S


class Quarantine:
    """Remembers the fingerprints of poison requests, for clients that send them again."""

    def __init__(self) -> None:
        self._until_s: OrderedDict[Hashable, float] = OrderedDict()

    def add(self, fingerprint: Hashable, now_s: float) -> None:
        self._until_s[fingerprint] = now_s + QUARANTINE_S
        self._until_s.move_to_end(fingerprint)
        if len(self._until_s) > _MAX_QUARANTINED:
            self._until_s.popitem(last=False)

    def is_empty(self, now_s: float) -> bool:
        """Forgets those whose time is over, and returns whether none is left."""
        while self._until_s and next(iter(self._until_s.values())) <= now_s:
            self._until_s.popitem(last=False)
        return not self._until_s

    def __contains__(self, fingerprint: Hashable) -> bool:
        return fingerprint in self._until_s

    def discard(self, fingerprint: Hashable) -> None:
        self._until_s.pop(fingerprint, None)
