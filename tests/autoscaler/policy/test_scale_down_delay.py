"""Tests a manifest's window, scale-down delay and retention period, in virtual time."""

from dataclasses import replace

import pytest

from autoscaler.policy.observation import Observation, Traffic
from autoscaler.policy.policy import Policy
from manifests.spec import Scaling

SCALING = Scaling(0, 8, "concurrency", 5)
BUSY = Traffic(arrivals_per_s=7, completions_per_s=7, mean_running=14, running=14)


def sizes_after_the_load(seconds, **settings):
    """Returns the size in each second after a load of three replicas has stopped."""
    policy, size, sizes = Policy(), 3, []
    for now_s in range(-20, seconds):
        traffic = BUSY if now_s < 0 else Traffic()
        observation = Observation(
            replace(SCALING, **settings), traffic, size, ready=size, start_s=60
        )
        size = policy(observation, now_s).replicas
        sizes.append(size)
    return sizes[20:]


@pytest.mark.parametrize(("window_s", "hold_s"), [(None, 120), (6, 6), (300, 300), (1000, 1000)])
def test_the_manifest_s_window_replaces_the_policy_s_hold(window_s, hold_s):
    sizes = sizes_after_the_load(hold_s + 5, window_s=window_s)
    assert sizes.index(0) == pytest.approx(hold_s, abs=2)


def test_the_scale_down_delay_postpones_each_step_and_the_last_replica_stays_longer():
    plain = sizes_after_the_load(100, window_s=10)
    delayed = sizes_after_the_load(100, window_s=10, scale_down_delay_s=30)
    assert delayed[29:] == plain[:-29] and set(delayed[:29]) == {3}
    kept = sizes_after_the_load(100, window_s=10, scale_down_delay_s=30, scale_to_zero_delay_s=40)
    assert kept.index(0) == delayed.index(0) + 40
    assert kept[delayed.index(0)] == 1


def test_the_window_the_delay_and_the_retention_period_add_up():
    sizes = sizes_after_the_load(140, window_s=60, scale_down_delay_s=30, scale_to_zero_delay_s=40)
    assert (sizes.index(1), sizes.index(0)) == pytest.approx((90, 130), abs=2)
