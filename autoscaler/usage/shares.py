"""Divides one team's limits among the gateways, by where its requests arrive.

Together the gateways are never allowed more than is left of a limit. A gateway admits a request
while it has used less than its allowance, so any fraction of a request admits one more. That
spares a team which keeps within a small limit a needless 429. For a team that is being refused,
requests are shared out whole.
"""

import math
from collections.abc import Sequence

from serve.protocol import Amounts, TeamLoad, TeamShare

_EVEN_PART = 0.1  # of a limit is shared evenly, so that a gateway without demand can get some


def share_limits(loads: Sequence[TeamLoad], gone: Amounts, tokens_today: int) -> list[TeamShare]:
    """Returns a share for each gateway's load.

    `gone` is what gateways that no longer answer have used, and `tokens_today` is the ledger's sum.
    """
    weights = _weights([load.demand for load in loads])
    settled_today = sum(load.used.daily_tokens - load.reserved_tokens for load in loads)
    gone = gone._replace(daily_tokens=max(0, tokens_today - settled_today))
    is_refused = any(load.was_refused for load in loads)
    allowances, totals = [], []
    for index, name in enumerate(Amounts._fields):
        used = [load.used[index] for load in loads]
        limit = max(0, (loads[0].limits[index] or 0) - gone[index])
        totals.append(sum(used) + gone[index])
        if name == "daily_tokens":  # what is used stays used, so only the rest can move
            left = max(0, limit - sum(used))
            allowances.append(
                [own + weight * left for own, weight in zip(used, weights, strict=True)]
            )
        else:
            allowances.append(_divide(limit, used, weights, whole=is_refused and name != "tpm"))
    return [
        TeamShare(
            allowances=Amounts._make(column[gateway] for column in allowances),
            elsewhere=Amounts._make(t - own for t, own in zip(totals, load.used, strict=True)),
            weight=weights[gateway],
        )
        for gateway, load in enumerate(loads)
    ]


def _weights(demands: Sequence[int]) -> list[float]:
    total, even = sum(demands), 1 / len(demands)
    if not total:
        return [even] * len(demands)
    return [_EVEN_PART * even + (1 - _EVEN_PART) * demand / total for demand in demands]


def _divide(
    limit: float, used: Sequence[float], weights: Sequence[float], whole: bool
) -> list[float]:
    """Holds each gateway to its weight's part, and gives what is free to those under theirs."""
    targets = [weight * limit for weight in weights]
    lacks = [max(0, target - own) for target, own in zip(targets, used, strict=True)]
    free = max(0, limit - sum(used))
    extras = [free * lack / sum(lacks) if lack else 0 for lack in lacks]
    if whole:
        extras = _rounded(extras)
    return [
        min(own, target) + more for own, target, more in zip(used, targets, extras, strict=True)
    ]


def _rounded(amounts: Sequence[float]) -> list[float]:
    """Rounds to whole numbers with the same sum, by the largest remainders."""
    whole = [float(math.floor(amount)) for amount in amounts]
    by_remainder = sorted(range(len(amounts)), key=lambda index: whole[index] - amounts[index])
    for index in by_remainder[: round(sum(amounts) - sum(whole))]:
        whole[index] += 1
    return whole
