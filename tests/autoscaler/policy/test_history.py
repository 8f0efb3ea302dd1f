import random

from autoscaler.policy.history import Extremes


def test_extremes_are_those_of_the_span_asked_for():
    rng, extremes, values = random.Random(0), Extremes(50), []
    for now_s in range(300):
        values.append(rng.randrange(40))
        extremes.add(values[-1], now_s)
        span_s = rng.randint(1, 50)
        assert extremes.within(span_s) == (min(values[-span_s:]), max(values[-span_s:]))
