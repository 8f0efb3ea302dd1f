"""Holds each team to its limits, and counts what each key uses.

The autoscaler reads `report` once a second, and answers with `apply`.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Iterator, Mapping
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
_NEXT_SHARE_WAIT_S = 2.5  # enough for two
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
            quota.set_limits(limits[team], now_s)

    async def wait_for_share(self, route: Route, key: ApiKey, meter: Meter) -> None:
        """Waits a moment for the autoscaler's next reply, if that may change a request's fate.

        It may if the gateway or the limit is new, since the team's day may be spent already. And it
        may if only this gateway's share is spent.
        """
        quota = self._quota_of(route, key)
        if not quota:
            return
        first_share_by_s = quota.created_s + FIRST_SHARE_WAIT_S
        if not quota.share and _now().loop_s < first_share_by_s:
            await self._wait_while(lambda: not quota.share, first_share_by_s)
        tokens = _tokens_to_reserve(quota.limits, meter)
        if quota.may_fit_next_share(tokens, now := _now()):
            quota.waiting += 1
            try:
                await self._wait_while(
                    lambda: quota.may_fit_next_share(tokens, _now()),
                    now.loop_s + _NEXT_SHARE_WAIT_S,
                )
            finally:
                quota.waiting -= 1

    @contextmanager
    def charge(
        self, ctx: RequestContext, route: Route, key: ApiKey, meter: Meter, metrics: ServiceMetrics
    ) -> Iterator[None]:
        """Reserves a request's tokens or raises a 429, and then settles on those that it used."""
        quota = self._quota_of(route, key)
        reserved_tokens = _reserve(quota, ctx, key.name, meter, metrics) if quota else 0
        unanswered_tokens = 0
        try:
            yield
        except asyncio.CancelledError:
            # A caller that leaves gets no bill, but must not keep replicas busy free of any limit.
            if meter.reached_replica and not meter.has_answer:
                unanswered_tokens = meter.estimated_prompt_tokens
            raise
        finally:
            now, tokens = _now(), meter.tokens
            if quota:
                used_tokens = tokens.prompt + tokens.completion + unanswered_tokens
                quota.settle(reserved_tokens, used_tokens, now)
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
        if self._has_reported:
            until_s = _now().loop_s + _LAST_REPORT_WAIT_S
            await self._wait_while(lambda: not self._usage.is_stored, until_s)
            if not self._usage.is_stored:
                log.warning("no autoscaler has stored this gateway's last usage, which is lost")

    async def _wait_while(self, condition: Callable[[], bool], until_s: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(until_s):
                while condition():
                    await self._replied.wait()

    def _quota_of(self, route: Route, key: ApiKey) -> Quota | None:
        if key.limits == NO_LIMITS:
            return None
        return self._quotas.get(f"{route.namespace}/{key.name}")


def _reserve(
    quota: Quota, ctx: RequestContext, name: str, meter: Meter, metrics: ServiceMetrics
) -> int:
    """Returns the tokens that it has reserved for a request, or raises a 429."""
    now, limits = _now(), quota.limits
    try:
        least = _least_token_limit(limits)
        if least and meter.max_output_tokens and meter.max_output_tokens > least[0]:
            metrics.record_limited(name, least[1])
            raise too_large_error(least[1], name, limits, meter.max_output_tokens)
        tokens = _tokens_to_reserve(limits, meter)
        if exceeded := quota.reserve(tokens, now):
            metrics.record_limited(name, exceeded.limit)
            raise limit_error(exceeded, name, limits)
        return tokens
    finally:
        ctx.response_headers += rate_limit_headers(quota, now)


def _tokens_to_reserve(limits: Limits, meter: Meter) -> int:
    least = _least_token_limit(limits)
    if not least:
        return 0
    output_tokens = meter.max_output_tokens
    if output_tokens is None:
        output_tokens = meter.choices * min(_DEFAULT_OUTPUT_TOKENS, least[0] // 4)
    return meter.estimated_prompt_tokens + output_tokens


def _least_token_limit(limits: Limits) -> tuple[int, str] | None:
    if limits.tpm and limits.tpm <= (limits.daily_tokens or limits.tpm):
        return limits.tpm, "tpm"
    return (limits.daily_tokens, "daily_tokens") if limits.daily_tokens else None


def _now() -> Now:
    return Now(asyncio.get_running_loop().time(), time.time())
