"""Divides one team's limits among the gateways, by where its requests arrive.

Together the gateways are never allowed more than is left of a limit. A gateway admits a request
while it has used less than its allowance, so any fraction of a request admits one more. That
spares a team which keeps within a small limit a needless 429. For a team that is being refused,
requests are shared out whole.
"""

import math
from collections.abc import Iterable, Sequence

from serve.protocol import AGE_STEP_S, RATE_WINDOW_S, Amounts, TeamLoad, TeamShare

# These parts are shared evenly, so that a gateway without demand can get some: of a limit, and of
# what is free of it, where a misplaced share costs only a second.
_EVEN_PART, _EVEN_PART_OF_FREE = 0.1, 0.5
# With less than this part of a limit free, a gateway that has more than its weight is held back.
_NEARLY_SPENT = 0.1
_TOKEN_LIMITS = ("tpm", "daily_tokens")


def share_limits(loads: Sequence[TeamLoad], gone: Amounts, tokens_today: int) -> list[TeamShare]:
    """Returns a share for each gateway's load.

    `gone` is what gateways that no longer answer have used, and `tokens_today` is the ledger's sum.
    """
    demands = [load.demand for load in loads]
    weights, weights_of_free = _weights(demands, _EVEN_PART), _weights(demands, _EVEN_PART_OF_FREE)
    settled_today = sum(load.used.daily_tokens - load.reserved_tokens for load in loads)
    gone = gone._replace(daily_tokens=max(0, tokens_today - settled_today))
    is_refused = any(load.was_refused for load in loads)
    waiting = [load.waiting for load in loads]
    allowances, totals = [], []
    for index, name in enumerate(Amounts._fields):
        used = [load.used[index] for load in loads]
        limit = max(0, (loads[0].limits[index] or 0) - gone[index])
        totals.append(sum(used) + gone[index])
        free = max(0, limit - sum(used))
        if free < _NEARLY_SPENT * limit and name != "daily_tokens":  # a day's use stays used
            kept, extras = _move_towards(weights, limit, used)
        else:
            kept, extras = used, [weight * free for weight in weights_of_free]
        if any(waiting) and any(extras):
            extras = _waiting_first(
                waiting, extras, free if name in _TOKEN_LIMITS else sum(waiting)
            )
        if is_refused and name not in _TOKEN_LIMITS:
            extras = _rounded(extras)
        allowances.append(
            [own + extra if extra else k for own, k, extra in zip(used, kept, extras, strict=True)]
        )
    return [
        TeamShare(
            allowances=Amounts._make(column[gateway] for column in allowances),
            elsewhere=Amounts._make(t - own for t, own in zip(totals, load.used, strict=True)),
            weight=weights[gateway],
        )
        for gateway, load in enumerate(loads)
    ]


def still_counted(last_loads: Iterable[tuple[TeamLoad, float]]) -> Amounts:
    """Returns what is left in the minute's windows of some loads, each of so many seconds ago."""
    recent = [
        counts
        for load, since_s in last_loads
        for index, counts in enumerate(load.by_age)
        if since_s + index * AGE_STEP_S < RATE_WINDOW_S
    ]
    return Amounts(rpm=sum(requests for requests, _ in recent), tpm=sum(t for _, t in recent))


def _weights(demands: Sequence[float], even_part: float) -> list[float]:
    total, even = sum(demands), 1 / len(demands)
    if not total:
        return [even] * len(demands)
    return [even_part * even + (1 - even_part) * demand / total for demand in demands]


def _move_towards(
    weights: Sequence[float], limit: float, used: Sequence[float]
) -> tuple[list[float], list[float]]:
    """Returns how much of its use each gateway may renew, and what it gets of what is free."""
    targets = [weight * limit for weight in weights]
    lacks = [max(0, target - own) for target, own in zip(targets, used, strict=True)]
    free = max(0, limit - sum(used))
    extras = [free * lack / sum(lacks) if lack else 0 for lack in lacks]
    return [min(pair) for pair in zip(used, targets, strict=True)], extras


def _waiting_first(waiting: Sequence[int], extras: Sequence[float], wanted: float) -> list[float]:
    """Gives up to `wanted` of what is free to the gateways at which requests wait for it."""
    free = sum(extras)
    taken = min(wanted, free)
    return [
        taken * count / sum(waiting) + extra * (1 - taken / free)
        for count, extra in zip(waiting, extras, strict=True)
    ]


def _rounded(amounts: Sequence[float]) -> list[float]:
    """Rounds to whole numbers with the same sum, by the largest remainders."""
    whole = [float(math.floor(amount)) for amount in amounts]
    by_remainder = sorted(range(len(amounts)), key=lambda index: whole[index] - amounts[index])
    for index in by_remainder[: round(sum(amounts) - sum(whole))]:
        whole[index] += 1
    return whole
