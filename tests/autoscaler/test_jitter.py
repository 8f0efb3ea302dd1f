import pytest

from autoscaler.jitter import delay_until_next_s, next_due_s


def test_due_times_are_spread_over_the_whole_seconds_of_the_period():
    assert {next_due_s(f"n/{number}", 20, 100.5) for number in range(500)} == set(range(101, 121))


def test_a_timer_that_fires_early_does_not_fire_again_for_the_same_due_time():
    assert delay_until_next_s("any", 1, 99.999) == pytest.approx(1.001)
