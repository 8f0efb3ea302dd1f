"""Shares one gateway's memory among its connections, uploads, queues and running requests.

Each connection has one reservation, which is charged to an account: first that of all connections
without a request, then that of its caller's uploads, and then that of its caller at one service.
When memory is short, the account that holds the most gives way, so a flood harms only its sender.
A request that has reached a replica is never evicted, so no account may hold all of the budget.
"""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from serve.api.errors import ApiError

RESERVATION = "reservation"  # its key in a request's ASGI state
# What a request's tasks, buffers and connection to its replica take, beside its body.
REQUEST_BYTES = 48 << 10
# The rest is for the interpreter, the copies made while one body is read, and socket buffers.
_BUDGET_SHARE_OF_LIMIT = 0.5
_CONNECTIONS_SHARE = 1 / 8
_KEYLESS_SHARE = 0.5  # of the requests' part, while any service has keys
_CALLER_SHARE = 0.75  # of the requests' part, for one caller at one service


class Account(NamedTuple):
    """Whom memory is charged to."""

    key: str | None  # an API key's digest; empty without a valid one, and None without a request
    service: str = ""  # empty until the request has been read
    had_key: bool = False  # of a connection without a request: its last had a valid key


CONNECTIONS = Account(None)
# They share the limit of the others, but a flood without a key cannot close them.
KEYED_CONNECTIONS = Account(None, had_key=True)


class Reservation:
    """The memory of one connection and its request. `on_evict` must free it soon."""

    __slots__ = ("_budget", "account", "closed", "on_evict", "pinned", "size_bytes")

    def __init__(self, budget: "MemoryBudget", on_evict: Callable[[], None]) -> None:
        self._budget = budget
        self.on_evict = on_evict
        self.account = CONNECTIONS
        self.size_bytes = 0
        self.pinned = self.closed = False

    def grow(self, more_bytes: int, account: Account | None = None) -> bool:
        """Takes more, in another account if one is given. If that fails, it changes nothing."""
        return self._budget.assign(self, self.size_bytes + more_bytes, account or self.account)

    def pin(self) -> None:
        """Protects it from eviction until its next `reset`."""
        self._budget.pin(self)

    def reset(self) -> None:
        """Gives everything back."""
        self._budget.discharge(self)
        self.account, self.size_bytes, self.pinned = CONNECTIONS, 0, False

    def close(self) -> None:
        """Gives everything back for good, so that a request which ends later takes nothing."""
        self.reset()
        self.closed, self.on_evict = True, lambda: None  # its connection is freed at once


class _Evictable:
    """One account's reservations that may be evicted, the least recently changed first."""

    __slots__ = ("reservations", "size_bytes")

    def __init__(self) -> None:
        self.reservations: dict[Reservation, None] = {}
        self.size_bytes = 0


class MemoryBudget:
    """Counts the reservations of a process that may use `limit_bytes` in all."""

    def __init__(self, limit_bytes: int) -> None:
        budget_bytes = limit_bytes * _BUDGET_SHARE_OF_LIMIT
        self.max_connection_bytes = int(budget_bytes * _CONNECTIONS_SHARE)
        self.max_request_bytes = int(budget_bytes) - self.max_connection_bytes
        self.protects_keys = False  # whether any service has keys
        self.connection_bytes = self.request_bytes = self.keyless_bytes = 0
        self.evictions = 0
        self._evictable: dict[Account, _Evictable] = {}
        self._caller_bytes: Counter[Account] = Counter()  # of the accounts that name a service

    @property
    def used_share(self) -> float:
        """How full the fullest of its limits is, where at 1 something is refused or evicted."""
        keyless_bytes = self.keyless_bytes if self.protects_keys else 0
        return max(
            self.connection_bytes / self.max_connection_bytes,
            self.request_bytes / self.max_request_bytes,
            keyless_bytes / (self.max_request_bytes * _KEYLESS_SHARE),
            max(self._caller_bytes.values(), default=0) / (self.max_request_bytes * _CALLER_SHARE),
        )

    def assign(self, reservation: Reservation, size_bytes: int, account: Account) -> bool:
        """Sets a reservation's size and account, evicting others if need be, or returns false."""
        if reservation.closed:
            return False
        before = reservation.size_bytes, reservation.account
        self._recharge(reservation, size_bytes, account)
        while (rivals := self._accounts_over_limit(account)) is not None:
            victim = self._victim(rivals, at_least_bytes=size_bytes - before[0])
            self.evictions += 1
            if not victim or victim is reservation:
                self._recharge(reservation, *before)
                return False
            victim.reset()
            victim.on_evict()
        return True

    def pin(self, reservation: Reservation) -> None:
        self._stop_being_evictable(reservation)
        reservation.pinned = True

    def discharge(self, reservation: Reservation) -> None:
        self._stop_being_evictable(reservation)
        self._count(reservation.account, -reservation.size_bytes)

    def _recharge(self, reservation: Reservation, size_bytes: int, account: Account) -> None:
        self.discharge(reservation)
        reservation.size_bytes, reservation.account = size_bytes, account
        self._count(account, size_bytes)
        if size_bytes and not reservation.pinned:
            if not (evictable := self._evictable.get(account)):
                evictable = self._evictable[account] = _Evictable()
            evictable.reservations[reservation] = None
            evictable.size_bytes += size_bytes

    def _stop_being_evictable(self, reservation: Reservation) -> None:
        if reservation.size_bytes and not reservation.pinned:
            evictable = self._evictable[reservation.account]
            del evictable.reservations[reservation]
            evictable.size_bytes -= reservation.size_bytes
            if not evictable.reservations:
                del self._evictable[reservation.account]

    def _count(self, account: Account, more_bytes: int) -> None:
        if account.key is None:
            self.connection_bytes += more_bytes
            return
        self.request_bytes += more_bytes
        if not account.key:
            self.keyless_bytes += more_bytes
        if account.service:
            self._caller_bytes[account] += more_bytes
            if not self._caller_bytes[account]:
                del self._caller_bytes[account]

    def _accounts_over_limit(self, account: Account) -> list[Account] | None:
        """Returns the accounts that share a limit which this one is over, or None if it is not."""
        if account.key is None:
            is_over = self.connection_bytes > self.max_connection_bytes
            return [CONNECTIONS, KEYED_CONNECTIONS] if is_over else None
        if self._caller_bytes[account] > self.max_request_bytes * _CALLER_SHARE:
            return [account]
        max_keyless_bytes = self.max_request_bytes * _KEYLESS_SHARE
        if not account.key and self.protects_keys and self.keyless_bytes > max_keyless_bytes:
            return [other for other in self._evictable if other.key == ""]
        if self.request_bytes > self.max_request_bytes:
            return [other for other in self._evictable if other.key is not None]
        return None

    def _victim(self, accounts: list[Account], at_least_bytes: int) -> Reservation | None:
        """Returns the largest account's newest waiting request, or its longest silent connection.

        An account that holds less than is being asked for does not give way.
        """
        sizes = [(self._evictable[a].size_bytes, a) for a in accounts if a in self._evictable]
        size_bytes, account = max(sizes, key=lambda entry: entry[0], default=(0, None))
        if not account or size_bytes < at_least_bytes:
            return None
        reservations = self._evictable[account].reservations
        return next(reversed(reservations) if account.service else iter(reservations))


def out_of_memory() -> ApiError:
    message = "The gateway has no memory left for this caller's requests."
    return ApiError(429, message, code="out_of_memory", headers={"retry-after": "1"})
