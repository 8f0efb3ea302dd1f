"""Tests the decision on the gateways' count, second by second."""

import random

import pytest

from autoscaler.policy.gateways import (
    GatewayLoad,
    GatewayObservation,
    GatewayPolicy,
    GatewayScaling,
    least_busy,
)

SCALING = GatewayScaling(minimum=2, maximum=8, cpu_target=0.6, scale_down_delay_s=300)


class Gateways:
    """Carries out each decision at once, and spreads the load evenly."""

    def __init__(self, size=2, **scaling):
        self.size, self.scaling = size, SCALING._replace(**scaling)
        self.policy, self.now_s = GatewayPolicy(), 0

    def run(self, seconds, cpu=0.0, memory=0.0, **others):
        """Returns the last decision. `others` has loads by name, and None for no answer."""
        for _ in range(seconds):
            self.now_s += 1
            names = {f"g{number}" for number in range(self.size)}
            load = GatewayLoad(min(1, cpu / self.size), memory / self.size)
            loads = {k: v for k, v in (dict.fromkeys(names, load) | others).items() if v}
            seen = GatewayObservation(self.scaling, self.size, names, loads)
            decision = self.policy(seen, self.now_s)
            self.size = decision.replicas
        return decision


@pytest.mark.parametrize(
    ("cpu", "memory", "count", "cause"),
    [
        (0, 0, 2, "minimum"),
        (1.3, 0, 3, "cpu"),
        (2.9, 1, 5, "cpu"),
        (0.2, 1.7, 4, "memory"),
        (50, 0, 8, "maximum"),
    ],
)
def test_a_steady_load_gets_its_quotient_within_the_bounds(cpu, memory, count, cause):
    assert Gateways().run(1000, cpu, memory)[:2] == (count, cause)


def test_a_load_exactly_at_the_target_adds_none():
    assert Gateways(3).run(1000, cpu=1.8).replicas == 3


def test_saturated_gateways_are_added_to_within_seconds_but_not_for_a_spike():
    gateways = Gateways()
    gateways.run(60, cpu=0.5)
    assert gateways.run(3, cpu=2).replicas == 2
    decision = gateways.run(8, cpu=2)
    assert decision.replicas == 3 and "of one gateway's CPU, at a target of 60%" in decision.reason


def test_a_load_that_spreads_to_new_gateways_is_not_counted_twice():
    gateways = Gateways()
    assert max(gateways.run(1, cpu=2.9).replicas for _ in range(100)) == 5


def test_the_count_falls_only_after_the_delay():
    gateways = Gateways(5)
    gateways.run(600, cpu=2.9)
    assert gateways.run(295, cpu=1.3)[:2] == (5, "scale_down_delay")
    assert gateways.run(25, cpu=1.3)[:2] == (3, "cpu")


def test_a_new_autoscaler_and_a_count_raised_by_hand_wait_for_the_delay_too():
    gateways = Gateways(6)
    assert (gateways.run(295).replicas, gateways.run(25).replicas) == (6, 2)
    gateways.size = 4
    assert (gateways.run(295).replicas, gateways.run(25).replicas) == (4, 2)


@pytest.mark.parametrize("report", [None, GatewayLoad(None)], ids=["silent", "an older release"])
def test_the_count_does_not_fall_while_a_load_is_unknown_or_soon_after(report):
    gateways = Gateways(4)
    assert gateways.run(1000, g1=report)[:2] == (4, "missing_data")
    assert (gateways.run(295).replicas, gateways.run(25).replicas) == (4, 2)


def test_one_missed_report_postpones_a_fall_by_no_more_than_itself():
    gateways = Gateways(4)
    gateways.run(310)
    assert gateways.run(10, g1=None).replicas == 4
    assert gateways.run(1).replicas == 2


def test_silence_adds_no_gateway_and_reported_load_still_does():
    assert Gateways(3).run(100, g0=None, g1=None, g2=None).replicas == 3
    assert Gateways(3).run(100, cpu=3, g0=None).replicas > 3


def test_a_gateway_that_is_too_busy_to_answer_each_time_still_counts():
    gateways = Gateways()
    for _ in range(5):
        gateways.run(1, cpu=2)
        gateways.run(4, g0=None, g1=None)
    assert gateways.size == 4


def test_a_leaving_gateway_s_load_counts_and_its_silence_holds_nothing():
    assert Gateways(4).run(1000, cpu=1, leaving=GatewayLoad(0.5)).replicas == 3
    assert Gateways(4).run(1000, cpu=1, leaving=None).replicas == 2


@pytest.mark.parametrize("seed", range(10))
def test_the_bounds_hold_from_the_first_decision_whatever_is_known(seed):
    rng = random.Random(seed)
    gateways = Gateways(rng.randint(1, 12))
    for _ in range(50):
        low = rng.randint(1, 6)
        high = low + rng.choice([0, 0, 1, 5])
        gateways.scaling = GatewayScaling(low, high, 0.6, rng.choice([0, 30]))
        load = {"cpu": rng.uniform(0, 8), "g0": rng.choice([None, GatewayLoad(0.1)])}
        for _ in range(rng.randint(1, 40)):
            assert low <= gateways.run(1, **load).replicas <= high


def test_those_with_the_fewest_requests_leave_and_of_equals_the_least_cpu():
    loads = {
        "streams": GatewayLoad(0.1, requests=9),
        "warm": GatewayLoad(0.5, requests=1),
        "cool": GatewayLoad(0.2, requests=1),
        "starting": GatewayLoad(None),
    }
    assert least_busy(loads, 2) == {"starting", "cool"}
