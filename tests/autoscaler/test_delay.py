"""A manifest's own window and delays, in virtual time."""

from dataclasses import replace

import pytest

from autoscaler.policy.observation import Observation, Traffic
from autoscaler.policy.policy import Policy
from manifests.spec import Scaling

SCALING = Scaling(0, 8, "concurrency", 5)
BUSY = Traffic(arrivals_per_s=7, completions_per_s=7, mean_running=14, running=14)


def sizes_after_the_load(seconds, **settings):
    policy, size, sizes = Policy(), 3, []
    for now_s in range(-20, seconds):
        traffic = BUSY if now_s < 0 else Traffic()
        seen = Observation(replace(SCALING, **settings), traffic, size, ready=size, start_s=60)
        size = policy(seen, now_s).replicas
        sizes.append(size)
    return sizes[20:]


@pytest.mark.parametrize(("window_s", "hold_s"), [(None, 120), (6, 6), (300, 300), (1000, 1000)])
def test_a_window_takes_the_place_of_the_hold(window_s, hold_s):
    assert sizes_after_the_load(hold_s + 5, window_s=window_s).index(0) == pytest.approx(
        hold_s, abs=2
    )


def test_a_delay_puts_off_each_step_down_and_the_last_replica_stays_longer():
    plain = sizes_after_the_load(100, window_s=10)
    delayed = sizes_after_the_load(100, window_s=10, scale_down_delay_s=30)
    assert delayed[29:] == plain[:-29] and set(delayed[:29]) == {3}
    kept = sizes_after_the_load(100, window_s=10, scale_down_delay_s=30, last_replica_s=40)
    assert kept.index(0) == delayed.index(0) + 40
    assert kept[delayed.index(0)] == 1
