"""Tells a caller of its limits, with OpenAI's headers and errors."""

import math

from serve.api.errors import ApiError
from serve.api.request_context import Header
from serve.gateway.quota import Exceeded, Now, Quota
from serve.protocol import Limits

_UNITS = {
    "rpm": "requests a minute",
    "tpm": "tokens a minute",
    "concurrency": "requests at once",
    "daily_tokens": "tokens a day",
}
_NO_RETRY = {"x-should-retry": "false"}
_LONGEST_USEFUL_RETRY_S = 120  # the openai client waits no longer


def rate_limit_headers(quota: Quota, now: Now) -> list[Header]:
    limits, headers = quota.limits, []
    requests, tokens = quota.minute_everywhere(now)
    for unit, limit, taken, window in (
        (b"requests", limits.rpm, requests, quota.requests),
        (b"tokens", limits.tpm, tokens, quota.tokens),
    ):
        if limit is not None:
            headers += [
                (b"x-ratelimit-limit-" + unit, b"%d" % limit),
                (b"x-ratelimit-remaining-" + unit, b"%d" % max(0, limit - taken)),
                (
                    b"x-ratelimit-reset-" + unit,
                    b"%ds" % math.ceil(window.until_empty_s(now.loop_s)),
                ),
            ]
    return headers


def limit_error(exceeded: Exceeded, name: str, limits: Limits) -> ApiError:
    """Returns the 429 for a request that the team of this name has no room for now."""
    limit, retry_after_s, _ = exceeded
    message = (
        f"This request would take {name} past its limit of {getattr(limits, limit):,} "
        f"{_UNITS[limit]}; try again in {retry_after_s:,} s."
    )
    headers = {"retry-after": str(retry_after_s)}
    if retry_after_s > _LONGEST_USEFUL_RETRY_S:
        headers |= _NO_RETRY
    code = "insufficient_quota" if limit == "daily_tokens" else "rate_limit_exceeded"
    return ApiError(429, message, code=code, headers=headers)


def too_large_error(limit: str, name: str, limits: Limits, output_tokens: int) -> ApiError:
    """Returns the 429 for a request that asks for more tokens than a whole limit."""
    message = (
        f"This request may generate {output_tokens:,} tokens, and {name} has a limit of "
        f"{getattr(limits, limit):,} {_UNITS[limit]}; lower max_tokens."
    )
    return ApiError(
        429, message, code="rate_limit_exceeded", headers={"retry-after": "60"} | _NO_RETRY
    )
