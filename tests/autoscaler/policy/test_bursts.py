"""Tests the holds between bursts, and the forecast of those that recur."""

import random

import pytest

from autoscaler.policy.config import PolicyConfig
from autoscaler.policy.forecast import forecast_gap
from tests.autoscaler.policy.scenario import Scenario

pytestmark = pytest.mark.heavy


def bursty(**settings):
    """Returns a service whose replicas have no room over the target, so a burst needs them all."""
    return Scenario(start_s=30, container_concurrency=7, **settings)


def play_bursts(scenario, gaps_s):
    """Returns, for each burst, the replicas ready as it begins and the fewest in the next gap."""
    results = []
    for gap_s in gaps_s:
        ready = scenario.latest.ready
        scenario.play(90, rate=4)  # which needs 5.6 replicas
        results.append((ready, min(scenario.play(round(gap_s), rate=0.3))))
    return results


def test_replicas_are_kept_between_irregular_bursts_and_removed_after_the_last():
    scenario = bursty()
    play_bursts(scenario, [300, 100])
    assert all(fewest >= 5 for _, fewest in play_bursts(scenario, [420, 150]))
    assert scenario.play(1000, rate=0.3)[-1] == 1


def test_fewer_replicas_are_kept_if_they_can_absorb_a_burst_without_a_queue_or_a_slowdown():
    scenario = Scenario(start_s=30)
    play_bursts(scenario, [300, 100])
    assert all(fewest == 2 for _, fewest in play_bursts(scenario, [420, 150]))
    assert not any(sample.queued for sample in scenario.run.samples)


@pytest.mark.parametrize(("metric", "target"), [("concurrency", 5), ("rps", 0.7)])
@pytest.mark.parametrize("wander", [0, 0.08])
def test_recurring_bursts_are_met_just_in_time_until_they_stop(metric, target, wander):
    scenario, rng = bursty(metric=metric, target=target), random.Random(0)
    gaps_s = [400 * rng.uniform(1 - wander, 1 + wander) for _ in range(8)]
    for ready, fewest in play_bursts(scenario, gaps_s)[5:]:
        assert ready >= 4 and fewest <= 2
    scenario.play(1200, rate=0.3)
    assert set(scenario.play(600, rate=0.3)) == {1}


def test_a_burst_that_comes_early_ends_the_forecast():
    scenario = bursty()
    play_bursts(scenario, [400] * 5 + [120])
    assert all(fewest >= 5 for _, fewest in play_bursts(scenario, [400, 400]))


def test_without_the_forecast_replicas_are_kept_through_the_gaps():
    results = play_bursts(bursty(forecast=False), [400] * 6)
    assert all(fewest >= 5 for _, fewest in results[2:])


def test_a_service_at_zero_is_started_for_a_burst_that_is_due():
    scenario = bursty(min_replicas=0)
    for _ in range(4):
        scenario.play(90, rate=2)
        sizes = scenario.play(1500)
    assert sizes[1300] == 0 and scenario.latest.ready >= 2


@pytest.mark.parametrize(
    "gaps_s",
    [[600, 600], [200, 900, 450], [150, 150, 150], [40_000, 44_000, 48_000]],
    ids=["too few", "irregular", "too short to save a start", "too wide a range to wait through"],
)
def test_no_forecast_is_made_where_it_would_not_pay(gaps_s):
    assert forecast_gap(gaps_s, 120, PolicyConfig()) is None


def test_a_daily_burst_is_expected_within_minutes():
    shortest_s, longest_s = forecast_gap([82_700, 82_830, 82_790], 120, PolicyConfig())
    assert 82_500 < shortest_s < 82_700 and 82_830 < longest_s < 83_000
