"""Tests that several gateways hold a limit between them, with their real quotas."""

import random

import pytest

from autoscaler.usage.shares import share_limits, still_counted
from serve.gateway.quota import Now, Quota
from serve.protocol import DAY_S, Amounts, Limits

TICKS_PER_S = 10


class Team:
    """One team's requests at some gateways. Each request takes a while and uses 100 tokens."""

    def __init__(self, limits, gateways, seed=0, start_s=1000 * DAY_S):
        self.quotas = [Quota(limits, 0) for _ in range(gateways)]
        self.admitted_s, self.refused, self.running_counts = [], 0, []
        self._rng, self._tick, self._start_s = random.Random(seed), 0, start_s
        self._running, self._tokens_by_day = [], {}

    def run(self, seconds, per_s, weights=None, shares=True, run_s=(0.5, 3)):
        for _ in range(seconds * TICKS_PER_S):
            now = Now(self._tick / TICKS_PER_S, self._start_s + self._tick / TICKS_PER_S)
            for request in [each for each in self._running if each[0] <= now.loop_s]:
                self._running.remove(request)
                request[1].settle(150, 100, now)
                self._tokens_by_day[now.day] = self._tokens_by_day.get(now.day, 0) + 100
            if shares and self._tick % TICKS_PER_S == 0:
                loads = [quota.load(now) for quota in self.quotas]
                divided = share_limits(loads, Amounts(), self._tokens_by_day.get(now.day, 0))
                for quota, share in zip(self.quotas, divided, strict=True):
                    quota.take_share(share, now)
            for _ in range(int(per_s / TICKS_PER_S + self._rng.random())):
                (quota,) = self._rng.choices(self.quotas, weights)
                if quota.reserve(150, now):
                    self.refused += 1
                else:
                    self.admitted_s.append(now.loop_s)
                    self._running.append((now.loop_s + self._rng.uniform(*run_s), quota))
            self.running_counts.append(len(self._running))
            self._tick += 1

    def in_minute_from(self, start_s):
        return sum(start_s <= at_s < start_s + 60 for at_s in self.admitted_s)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("limits", "allowed"), [(Limits(rpm=120), 120), (Limits(tpm=30_000), 300)])
def test_a_rate_holds_within_a_tenth_while_the_load_moves_between_gateways(limits, allowed, seed):
    team = Team(limits, gateways=4, seed=seed)
    for weights in ([1, 1, 1, 1], [1, 0, 0, 0], [0, 5, 1, 0]):
        team.run(120, per_s=allowed / 15, weights=weights)
    assert max(map(team.in_minute_from, range(300))) <= 1.1 * allowed
    assert len(team.admitted_s) >= 0.9 * 6 * allowed


@pytest.mark.parametrize("limit", [1, 3, 20])
def test_concurrency_holds_even_where_it_is_less_than_the_gateways(limit):
    team = Team(Limits(concurrency=limit), gateways=4)
    team.run(60, per_s=40, run_s=(2, 6))
    settled = team.running_counts[8 * TICKS_PER_S :]  # each gateway may admit one at first
    assert max(settled) == limit
    assert sum(settled) / len(settled) >= 0.8 * limit


def test_a_team_that_keeps_within_its_limits_is_never_refused():
    team = Team(Limits(rpm=600, tpm=100_000, concurrency=30, daily_tokens=10**6), gateways=3)
    team.run(180, per_s=3)
    assert team.refused == 0


@pytest.mark.parametrize("workers", [1, 4, 20])
def test_a_pool_of_clients_as_large_as_its_concurrency_waits_a_moment_and_is_never_refused(workers):
    rng, quotas = random.Random(workers), [Quota(Limits(concurrency=workers), 0) for _ in range(2)]
    ends, waiting, admitted = [(0, None)] * workers, [], 0
    for tick in range(120 * TICKS_PER_S):
        now = Now(tick / TICKS_PER_S, 0)
        if tick % TICKS_PER_S == 0:
            for quota in quotas:
                quota.waiting = sum(at is quota for _, at in waiting)
            shares = share_limits([quota.load(now) for quota in quotas], Amounts(), 0)
            for quota, share in zip(quotas, shares, strict=True):
                quota.take_share(share, now)
        for ended in [end for end in ends if end[0] <= now.loop_s]:
            ends.remove(ended)
            if ended[1]:
                ended[1].settle(0, 0, now)
            waiting.append((now.loop_s, rng.choice(quotas)))
        for since_s, quota in list(waiting):
            assert now.loop_s - since_s <= 2
            if not quota.may_fit_next_share(0, now):
                assert quota.reserve(0, now) is None
                waiting.remove((since_s, quota))
                ends.append((now.loop_s + rng.uniform(0.5, 3), quota))
                admitted += 1
    assert admitted > 0.75 * workers * 120 / 1.75


def test_what_a_gateway_had_used_leaves_the_minute_as_it_would_have_there():
    quota = Quota(Limits(rpm=600), 0)
    for at_s in (0, 30, 30, 59):
        quota.reserve(0, Now(at_s, 0))
    load = quota.load(Now(59, 0))
    assert [still_counted([(load, s)]).rpm for s in (0, 6, 30, 36, 60)] == [4, 3, 3, 1, 0]


def test_the_last_shares_hold_while_the_autoscaler_is_away():
    team = Team(Limits(rpm=300), gateways=3)
    team.run(30, per_s=20, weights=[4, 1, 1])
    team.run(210, per_s=20, weights=[4, 1, 1], shares=False)
    assert all(270 <= team.in_minute_from(start_s) <= 330 for start_s in (0, 60, 120, 180))


@pytest.mark.parametrize("shares", [True, False], ids=["with", "without the autoscaler"])
def test_a_day_s_tokens_are_spent_once_and_come_back_at_midnight(shares):
    team = Team(Limits(daily_tokens=20_000), gateways=3, start_s=1001 * DAY_S - 100)
    team.run(5, per_s=10)
    team.run(95, per_s=10, shares=shares)
    assert 180 <= len(team.admitted_s) <= 205
    team.run(100, per_s=10, shares=shares)
    assert 360 <= len(team.admitted_s) <= 410
