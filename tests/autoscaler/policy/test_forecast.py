import math
import random

import pytest

from autoscaler.policy.forecast import Forecast


def forecast_after(load_at, seconds, tick_s=1):
    """Returns the forecast after a noisy load, and every period that it used on the way."""
    forecast, rng, used = Forecast(), random.Random(0), set()
    for now_s in range(tick_s, seconds + 1, tick_s):
        load = load_at(now_s)
        forecast.add(rng.gauss(load, math.sqrt(5 * load / tick_s)), 5, 5, now_s)
        used.add(forecast.period_s)
    return forecast, used - {0}


@pytest.mark.parametrize(("period_s", "tick_s"), [(125, 1), (437, 1), (3600, 5), (86_400, 120)])
def test_a_period_is_found_and_predicts_when_the_next_burst_comes(period_s, tick_s):
    now_s = round(6.6 * period_s)
    forecast, _ = forecast_after(
        lambda at_s: 80 if at_s % period_s < period_s / 3 else 10, now_s, tick_s
    )
    assert forecast.peak(now_s, 0.1 * period_s).mean < 40
    assert forecast.peak(now_s, 0.4 * period_s).mean == pytest.approx(80, rel=0.15)


@pytest.mark.parametrize(
    "load_at",
    [
        lambda at_s: 50,
        lambda at_s: at_s / 30,
        lambda at_s: 10 if at_s < 1500 else 80,
        lambda at_s: 80 if 500 < at_s < 1400 and at_s % 300 < 100 else 10,
        lambda at_s: 80 if random.Random(at_s // 70).random() < 0.3 else 10,
    ],
    ids=["steady", "a ramp", "a step", "three bursts", "bursts at random"],
)
def test_no_period_is_found_where_there_is_none(load_at):
    _, used = forecast_after(load_at, 3000)
    assert not used
