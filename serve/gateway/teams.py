"""Holds each team to its limits, and counts what each key uses. No request waits for a call.

The autoscaler reads `report` once a second, and answers with `apply`.
"""

import asyncio
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress

from serve.api.request_context import RequestContext
from serve.gateway.meter import Meter
from serve.gateway.metrics import ServiceMetrics
from serve.gateway.quota import Now, Quota
from serve.gateway.rate_limits import limit_error, rate_limit_headers, too_large_error
from serve.gateway.usage_log import UsageLog
from serve.protocol import DAY_S, NO_LIMITS, ApiKey, Limits, Route, UsageReply, UsageReport

log = logging.getLogger(__name__)
FIRST_SHARE_WAIT_S = 3
_LAST_REPORT_WAIT_S = 20
# For a request without max_tokens, this is reserved, or a quarter of its limit if that is less.
_DEFAULT_OUTPUT_TOKENS = 1024


class Teams:
    """Has a `Quota` for each team with limits, by `namespace/name`."""

    def __init__(self) -> None:
        self._quotas: dict[str, Quota] = {}
        self._usage = UsageLog()
        self._replied = asyncio.Event()  # set and replaced at each reply
        self._has_reported = self._is_closing = False

    def update(self, limits: Mapping[str, Limits], now_s: float) -> None:
        self._quotas = {
            team: self._quotas.get(team) or Quota(each, now_s) for team, each in limits.items()
        }
        for team, quota in self._quotas.items():
            quota.limits = limits[team]

    async def wait_for_first_share(self, route: Route, key: ApiKey) -> None:
        """Waits a moment if the gateway or the team is new, since its day may be spent already."""
        if quota := self._quota_of(route, key):
            if quota.share or _now().loop_s >= quota.created_s + FIRST_SHARE_WAIT_S:
                return
            with suppress(TimeoutError):
                async with asyncio.timeout_at(quota.created_s + FIRST_SHARE_WAIT_S):
                    while not quota.share:
                        await self._replied.wait()

    @contextmanager
    def charge(
        self, ctx: RequestContext, route: Route, key: ApiKey, meter: Meter, metrics: ServiceMetrics
    ) -> Iterator[None]:
        """Reserves a request's tokens or raises a 429, and then settles on those that it used."""
        quota = self._quota_of(route, key)
        reserved_tokens = _reserve(quota, ctx, key.name, meter, metrics) if quota else 0
        try:
            yield
        finally:
            now, tokens = _now(), meter.tokens
            if quota:
                quota.settle(reserved_tokens, tokens.prompt + tokens.completion, now)
            if meter.has_answer:
                self._usage.add(now.day, route.namespace, route.name, key.name, tokens)
                metrics.record_usage(key.name, tokens)

    def report(self, boot_id: str) -> UsageReport:
        now, self._has_reported = _now(), True
        return UsageReport(
            boot_id=boot_id,
            day=now.day,
            batches=self._usage.unstored(),
            teams={team: quota.load(now) for team, quota in self._quotas.items()},
            is_closing=self._is_closing,
        )

    def apply(self, reply: UsageReply) -> None:
        self._usage.forget_stored(reply.stored_batch)
        shared = Now(_now().loop_s, reply.day * DAY_S)
        for team, share in reply.shares.items():
            if quota := self._quotas.get(team):
                quota.take_share(share, shared)
        self._replied.set()
        self._replied = asyncio.Event()

    async def wait_until_stored(self) -> None:
        """Lets the autoscaler store the last usage of a gateway that is about to exit."""
        self._is_closing = True
        try:
            async with asyncio.timeout(_LAST_REPORT_WAIT_S):
                while self._has_reported and not self._usage.is_stored:
                    await self._replied.wait()
        except TimeoutError:
            log.warning("no autoscaler has stored this gateway's last usage, which is lost")

    def _quota_of(self, route: Route, key: ApiKey) -> Quota | None:
        if key.limits == NO_LIMITS:
            return None
        return self._quotas.get(f"{route.namespace}/{key.name}")


def _reserve(
    quota: Quota, ctx: RequestContext, name: str, meter: Meter, metrics: ServiceMetrics
) -> int:
    """Returns the tokens that it has reserved for a request, or raises a 429."""
    now, limits, output_tokens = _now(), quota.limits, meter.max_output_tokens
    token_limits = {"tpm": limits.tpm, "daily_tokens": limits.daily_tokens}
    stated = [(tokens, limit) for limit, tokens in token_limits.items() if tokens is not None]
    try:
        tokens = 0
        if stated:
            least_tokens, limit = min(stated)
            if output_tokens is None:
                output_tokens = min(_DEFAULT_OUTPUT_TOKENS, least_tokens // 4)
            elif output_tokens > least_tokens:
                metrics.record_limited(name, limit)
                raise too_large_error(limit, name, limits, output_tokens)
            tokens = meter.estimated_prompt_tokens + output_tokens
        if exceeded := quota.reserve(tokens, now):
            metrics.record_limited(name, exceeded.limit)
            raise limit_error(exceeded, name, limits)
        return tokens
    finally:
        ctx.response_headers += rate_limit_headers(quota, now)


def _now() -> Now:
    return Now(asyncio.get_running_loop().time(), time.time())
