"""Counts what one team uses on this gateway, and holds it to the gateway's share of its limits.

The shares come from the autoscaler once a second (autoscaler/usage/shares.py). Until one has come,
the gateway has the whole of each limit.
"""

import math
from collections import deque
from itertools import zip_longest
from typing import NamedTuple

from serve.protocol import AGE_STEP_S, DAY_S, RATE_WINDOW_S, Amounts, Limits, TeamLoad, TeamShare

_DEMAND_WINDOW_S = 5
# After this, what the other gateways had used is out of date, and only the weight is kept.
SHARE_STALE_S = 10


class Now(NamedTuple):
    """The time on the event loop's clock, for the windows, and on the wall's, for the day."""

    loop_s: float
    unix_s: float

    @property
    def day(self) -> int:
        return int(self.unix_s // DAY_S)


class Exceeded(NamedTuple):
    limit: str  # a field of `Limits`
    retry_after_s: int
    is_only_share: bool  # the team may be within it, and only this gateway's share is spent


class Window:
    """Sums what was added in the last `span_s`. An amount leaves it at most a second late."""

    def __init__(self, span_s: float) -> None:
        self._span_s, self._total = span_s, 0
        self._seconds: deque[tuple[float, int]] = deque()  # the latest time in each, and its sum

    def add(self, amount: int, now_s: float) -> None:
        self._total = self.total(now_s) + amount
        if self._seconds and int(self._seconds[-1][0]) == int(now_s):
            amount += self._seconds.pop()[1]
        self._seconds.append((now_s, amount))

    def total(self, now_s: float) -> int:
        while self._seconds and self._seconds[0][0] + self._span_s <= now_s:
            self._total -= self._seconds.popleft()[1]
        return self._total

    def until_lower_s(self, by: float, now_s: float) -> float:
        """Returns in how long the sum will have fallen by so much, or else the whole span."""
        for added_s, amount in self._seconds:
            by -= amount
            if by <= 0:
                return added_s + self._span_s - now_s
        return self._span_s

    def by_age(self, now_s: float) -> list[int]:
        """Returns the sum of each `AGE_STEP_S`, the latest first."""
        sums = [0] * math.ceil(self._span_s / AGE_STEP_S) if self.total(now_s) else []
        for added_s, amount in self._seconds if sums else ():
            sums[min(int((now_s - added_s) // AGE_STEP_S), len(sums) - 1)] += amount
        return sums

    def until_empty_s(self, now_s: float) -> float:
        return max(0.0, self._seconds[-1][0] + self._span_s - now_s) if self._seconds else 0.0


class Quota:
    """One team's requests and tokens. A request's tokens are reserved until it is settled."""

    def __init__(self, limits: Limits, created_s: float) -> None:
        self.limits, self.created_s = limits, created_s
        self.share: TeamShare | None = None
        self.waiting = 0  # requests that wait for the next share
        self.requests, self.tokens = Window(RATE_WINDOW_S), Window(RATE_WINDOW_S)
        self._shared = Now(0, 0)
        self._by_weight = self._stale = _by_weight(limits, 1)
        self._asked = Window(_DEMAND_WINDOW_S)
        self._refused_s = -math.inf
        self._running = self._reserved_tokens = self._tokens_today = self._day = 0

    def set_limits(self, limits: Limits, now_s: float) -> None:
        if limits != self.limits:  # the share is of the former ones
            self.limits, self.created_s, self.share = limits, now_s, None
            self._by_weight = _by_weight(limits, 1)

    def may_fit_next_share(self, tokens: int, now: Now) -> bool:
        """Returns whether a request is held up only by how the limits are shared at the moment."""
        share = self.share
        if not share or share.weight == 1 or now.loop_s >= self._shared.loop_s + SHARE_STALE_S:
            return False
        exceeded = self._exceeded(tokens, now)
        return bool(exceeded) and all(each.is_only_share for each in exceeded)

    def reserve(self, tokens: int, now: Now) -> Exceeded | None:
        """Counts a request that may use so many tokens, or returns the limit that it would pass."""
        self._asked.add(1, now.loop_s)
        if exceeded := self._exceeded(tokens, now):
            self._refused_s = now.loop_s
            return max(exceeded, key=lambda each: each.retry_after_s)
        self.requests.add(1, now.loop_s)
        self._running += 1
        self._reserved_tokens += tokens
        return None

    def settle(self, reserved_tokens: int, used_tokens: int, now: Now) -> None:
        """Ends a request, and counts its real tokens in the place of those reserved."""
        self._running -= 1
        self._reserved_tokens -= reserved_tokens
        if used_tokens:
            self.tokens.add(used_tokens, now.loop_s)
            self._tokens_today = self._settled_today(now) + used_tokens
            self._day = now.day

    def minute_everywhere(self, now: Now) -> tuple[float, float]:
        """Returns the last minute's requests and tokens on all gateways, as far as is known."""
        elsewhere = self._share_in_force(now).elsewhere
        tokens = self.tokens.total(now.loop_s) + self._reserved_tokens
        return self.requests.total(now.loop_s) + elsewhere.rpm, tokens + elsewhere.tpm

    def load(self, now: Now) -> TeamLoad:
        # The last few seconds alone would be mostly chance for a team with few requests.
        usual = self.requests.total(now.loop_s) * _DEMAND_WINDOW_S / RATE_WINDOW_S
        requests, tokens = self.requests.by_age(now.loop_s), self.tokens.by_age(now.loop_s)
        return TeamLoad(
            limits=self.limits,
            used=self._used(now),
            reserved_tokens=self._reserved_tokens,
            demand=self._asked.total(now.loop_s) + usual + self._running,
            was_refused=now.loop_s < self._refused_s + _DEMAND_WINDOW_S,
            waiting=self.waiting,
            by_age=tuple(zip_longest(requests, tokens, fillvalue=0)),
        )

    def take_share(self, share: TeamShare, shared: Now) -> None:
        self.share, self._shared = share, shared
        self._by_weight = _by_weight(self.limits, share.weight)
        # Unlike a minute's, the day's use does not go out of date.
        self._stale = TeamShare(
            self._by_weight.allowances._replace(daily_tokens=share.allowances.daily_tokens),
            Amounts(daily_tokens=share.elsewhere.daily_tokens),
            share.weight,
        )

    def _exceeded(self, tokens: int, now: Now) -> list[Exceeded]:
        allowances, elsewhere, _ = self._share_in_force(now)
        exceeded = []
        for name, limit, wanted, own, allowance, others in zip(
            Limits._fields,
            self.limits,
            (1, tokens, 1, tokens),
            self._used(now),
            allowances,
            elsewhere,
            strict=True,
        ):
            if limit is None:
                continue
            # A prompt's size is only estimated, so one over the limit runs if nothing else has.
            excess = own + others + min(wanted, limit) - limit
            if excess > 0 or own >= allowance:
                # What was running elsewhere a moment ago may have ended.
                is_only_share = own < limit if name == "concurrency" else excess <= 0
                wait_s = math.ceil(self._wait_s(name, excess, now))
                exceeded.append(Exceeded(name, wait_s, is_only_share))
        return exceeded

    def _used(self, now: Now) -> Amounts:
        return Amounts(
            rpm=self.requests.total(now.loop_s),
            tpm=self.tokens.total(now.loop_s) + self._reserved_tokens,
            concurrency=self._running,
            daily_tokens=self._settled_today(now) + self._reserved_tokens,
        )

    def _settled_today(self, now: Now) -> int:
        return self._tokens_today if self._day == now.day else 0

    def _share_in_force(self, now: Now) -> TeamShare:
        if not self.share or self._shared.day != now.day:
            return self._by_weight
        return self.share if now.loop_s < self._shared.loop_s + SHARE_STALE_S else self._stale

    def _wait_s(self, limit: str, excess: float, now: Now) -> float:
        """Returns when to try again. A second is enough for a new share, or for a request's end."""
        if limit == "rpm" and excess > 0:
            return self.requests.until_lower_s(excess, now.loop_s)
        if limit == "concurrency" or excess <= self._reserved_tokens:
            return 1
        if limit == "tpm":
            return self.tokens.until_lower_s(excess - self._reserved_tokens, now.loop_s)
        return DAY_S - now.unix_s % DAY_S


def _by_weight(limits: Limits, weight: float) -> TeamShare:
    """Returns the share of a gateway that does not know what the others have used."""
    return TeamShare(Amounts._make(weight * (limit or 0) for limit in limits), Amounts(), weight)
