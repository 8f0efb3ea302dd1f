"""Tests the baselines against their projects' own unit-test values and documented timing."""

import pytest

from autoscaler.policy.observation import Observation, Traffic
from loadtest.baselines import hpa
from loadtest.baselines.kpa import BucketWindow, Kpa
from loadtest.baselines.ray import RayServe
from manifests.spec import Scaling


@pytest.mark.parametrize(
    ("settings", "target", "ticks"),  # each tick: time, stable, panic, ready, result
    [
        ({}, 10, [(0, 50, 10, 1, 5), (0, 100, 10, 1, 10)]),
        ({}, 10, [(0, 1000, 1001, 1, 10), (0, 1000, 1001, 10, 100)]),
        ({}, 10, [(0, 1, 1, 100, 10), (0, 1, 1, 10, 1)]),
        (
            {},
            10,
            [(0, 100, 100, 1, 10), (0, 100, 1000, 10, 100), (30, 1, 1, 10, 100), (61, 1, 1, 10, 1)],
        ),
        ({}, 1, [(0, 11, 25, 10, 25), (30, 30, 41, 40, 41), (62, 50, 56, 55, 50)]),
        ({"max_scale_up_rate": 1.1}, 1, [(0, 3, 3.1, 2, 3)]),
        ({"max_scale_down_rate": 1.1}, 10, [(0, 1, 1, 100, 90)]),
        ({}, 10, [(0, 1000, 888, 0, 10)]),
        ({"activation_scale": 2}, 10, [(0, 0, 0, 1, 0), (0, 1, 0, 1, 2)]),
        (
            {"scale_down_delay_s": 300, "panic_threshold": 100},
            10,
            [(2, 40, 40, 0, 4), (300, 0, 0, 0, 4), (302, 0, 0, 0, 0)],
        ),
    ],
)
def test_knative_s_ticks(settings, target, ticks):
    kpa = Kpa(**{"max_scale_up_rate": 10, "max_scale_down_rate": 10} | settings)
    for now_s, stable, panic, ready, result in ticks:
        assert kpa.tick(stable, panic, ready, target, now_s) == result


def test_knative_s_window():
    window = BucketWindow(5)
    window.write(0, 1)
    assert window.mean(0) == 1
    for second in range(1, 5):
        window.write(second, second + 1)
    assert [window.mean(second) for second in (4, 6, 10)] == [3, 4, 0]
    for second, value, read_at, mean in [(6, 91, 6, 20.6), (60, 1984, 60, 1984), (57, 4, 60, 497)]:
        window.write(second, value)
        assert window.mean(read_at) == mean


def test_knative_s_target():
    cases = [(12, 0.75), (1, 0.8), (10, 0.75), (1, 0.001)]
    assert [Kpa(share).target(capacity) for capacity, share in cases] == [9, 0.8, 7.5, 0.01]


def test_the_hpa_s_recommendations_for_an_external_metric():
    averages = [(3, 2150), (5, 2867), (3, 2900)]
    assert [hpa.replicas_for_average_value(8600, *case) for case in averages] == [4, 3, 3]
    assert [hpa.replicas_for_value(8600, *case) for case in [(3, 1, 4400), (3, 3, 8888)]] == [2, 3]


@pytest.mark.parametrize(
    ("samples", "target", "result"),
    [
        ([20_000, 10_000, 30_000], 15_000, 4),
        ([50_000, 10_000, 30_000], 15_000, 6),  # the third is running, and not ready
        ([12_000] * 5, 20_000, 3),
        ([20_000, 21_000, 21_000], 20_000, 3),
    ],
)
def test_the_hpa_s_recommendations_for_a_metric_of_each_pod(samples, target, result):
    assert hpa.replicas_for_pods(samples, len(samples), target) == result


def test_the_hpa_counts_pods_without_a_sample_against_a_change():
    assert hpa.replicas_for_pods([20, 20], 4, 10, pending=2) == 4
    assert hpa.replicas_for_pods([30, 30], 4, 10, pending=2) == 6
    assert hpa.replicas_for_pods([1, 1], 4, 10) == 3


@pytest.mark.parametrize(
    ("rules", "size", "recommendation", "result"),
    [
        ({}, 10, 50, 20),
        ({"up": hpa.ScalingRules(pods=100, percent=100)}, 10, 500, 110),
        ({"up": hpa.ScalingRules(percent=1)}, 3, 1000, 4),
        ({"down": hpa.ScalingRules(pods=20, percent=1)}, 100, 2, 80),
        ({"up": hpa.ScalingRules(pods=2, percent=50, select=min)}, 1, 1000, 2),
        ({"down": hpa.ScalingRules(pods=2, percent=50, select=min)}, 5, 1, 3),
    ],
)
def test_the_hpa_s_behavior(rules, size, recommendation, result):
    assert hpa.Hpa(hpa.Behavior(**rules)).stabilize(recommendation, size, 0) == result


@pytest.mark.parametrize(("history", "result"), [({480: 4, 540: 5}, 5), ({0: 10, 60: 9}, 3)])
def test_the_hpa_s_stabilization(history, result):
    baseline = hpa.Hpa()
    for at_s, recommendation in history.items():
        baseline.stabilize(recommendation, 100, at_s)
    assert baseline.stabilize(3, 100, 600) == result


def size_changes(baseline, load_at, seconds, size):
    """Returns each new size by the time of its change. Replicas are ready at once."""
    changes = {}
    for now_s in range(1, seconds):
        load = load_at(now_s)
        traffic = Traffic(mean_running=load, running=load)
        observation = Observation(Scaling(0, 99, target=10), traffic, size, ready=size, start_s=0)
        wanted = baseline(observation, now_s).replicas
        if wanted != size:
            changes[now_s] = size = wanted
    return changes


@pytest.mark.parametrize("metric", ["AverageValue", "Value", "Pods"])
def test_the_hpa_doubles_each_sync_and_keda_takes_it_to_zero(metric):
    changes = size_changes(
        hpa.Hpa(metric=metric), lambda now_s: 160 if now_s < 100 else 0, 600, size=1
    )
    assert changes == {15: 4, 30: 8, 45: 16, 390: 0}


@pytest.mark.parametrize(
    ("rules", "changes"),
    [
        ({}, {15: 5, 30: 10, 45: 20}),
        ({"up": hpa.ScalingRules(pods=4, period_s=30)}, {15: 5, 45: 9, 75: 13}),
    ],
)
def test_the_hpa_s_behavior_limits_the_change_in_each_period(rules, changes):
    assert size_changes(hpa.Hpa(hpa.Behavior(**rules)), lambda _: 200, 100, size=1) == changes


def test_ray_starts_one_waits_30_s_to_grow_and_600_s_for_each_step_down():
    changes = size_changes(RayServe(), lambda now_s: 50 if now_s < 100 else 0, 1500, size=0)
    assert list(changes.values()) == [1, 5, 1, 0]
    assert list(changes) == pytest.approx([1, 31, 710, 1310], abs=10)


def test_knative_aims_at_70_percent_and_reaches_zero_a_window_after_the_last_request():
    changes = size_changes(Kpa(), lambda now_s: 70 if now_s < 200 else 0, 400, size=1)
    assert changes[2] == 10
    assert list(changes.items())[-1] == (260, 0)
