"""Tests the learner on made-up reports: its correction, its stored form, and absurd input."""

import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autoscaler.fleets.local.learnt_store import LearntStore
from autoscaler.policy.objective.attainment import Limits
from autoscaler.policy.objective.correction import Correction
from autoscaler.policy.objective.learner import CapacityLearner, FleetReading
from autoscaler.policy.objective.learnt import Learnt
from autoscaler.policy.objective.reach import Reach
from manifests.spec import LatencyObjective, Scaling
from serve.protocol import MAX_REPORTED, RequestTiming
from tests.autoscaler.objective.timings import timing

SCALING = Scaling(1, 10, objective=LatencyObjective(2, 0.05))
VERSION_1 = {
    "version": 1,
    "revision": "a",
    "fitMoments": [9, 9, 0, 0, 0.2, 9, 0, 0, 0.2, 0, 0, 0, 0, 0, 0.005],
    "fitRequests": 10,
    "batchBins": [[30, 0.03, 70, 600, 2000, 10]],
    "objective": "ttft=2 tpot=0.05 p=99",
    "capacity": 42.5,
    "correction": 0.9,
    "bestTpotSeconds": 0.06,
}


def reading(timings, running=10, refusals_per_s=0, slots=256, kv_cache_tokens=0):
    return FleetReading(
        timings, [], 1, running, 0, refusals_per_s, 0, 1, 0, 60, slots, kv_cache_tokens
    )


def corrected(*phases):
    """Returns the factor after phases, each of seconds, the fleet's condition and its misses."""
    correction, now_s = Correction(), 0
    for seconds, condition, miss_share in phases:
        for _ in range(seconds):
            now_s += 1
            correction.observe(condition, now_s)
            correction.update(miss_share, 0.01, 1, now_s)
    return correction.factor


def test_misses_lower_the_correction_slowly_and_within_a_bound():
    assert 0.9 < corrected((60, "near capacity", 1)) < 0.95
    assert corrected((3600, "near capacity", 1)) == 0.5


def test_only_load_near_the_capacity_shows_that_there_is_more():
    assert corrected((600, "light", 0)) == 1
    assert 1.01 < corrected((600, "near capacity", 0)) < 1.05
    assert corrected((60, "near capacity", 1), (3600, "light", 0)) == 1


def test_a_cold_start_and_a_full_fleet_correct_nothing_and_a_burst_little():
    assert corrected((300, "cold", 1), (300, "short", 1), (30, "light", 1)) == 1
    assert corrected((3600, "at maximum", 1)) == 1
    assert corrected((600, "short", 1)) == pytest.approx(0.96)
    assert corrected(*[(120, "short", 1), (120, "light", 0)] * 50) > 0.79


def test_a_wait_at_the_gateway_and_a_refusal_are_misses():
    learner = CapacityLearner("a", SCALING)
    learner.observe(reading([]), 10, 0)
    learner.observe(reading([timing()] * 6 + [timing(queued_s=2)] * 3, refusals_per_s=1), 10, 1)
    assert learner.attainment.share == pytest.approx(0.6)
    assert not any(learner.unreachable)


@pytest.mark.parametrize("misses", [{"other_timings": [timing(queued_s=9)]}, {"failures_per_s": 1}])
def test_other_revisions_and_failures_count_in_the_attainment_and_correct_nothing(misses):
    def learn(**fields):
        learner = CapacityLearner("a", SCALING)
        for now_s in range(120):
            learner.observe(reading([timing(10)] * 4)._replace(**fields), 10, now_s)
        return learner

    alone, with_misses = learn(), learn(**misses)
    assert with_misses.learnt() == alone.learnt()
    assert with_misses.attainment.share == pytest.approx(0.8, abs=0.01)


def test_a_stored_mark_that_is_within_its_limit_is_dropped():
    learnt = Learnt.from_json(VERSION_1 | {"bestTpotSeconds": 0.049})
    assert not any(CapacityLearner("a", SCALING, learnt).unreachable)


def test_a_mark_ends_once_the_idle_latency_has_stayed_within_the_limit():
    reach = Reach(Limits(tpot_s=0.021))
    for now_s, best_s, shown_s in [(0, 0.0212, 0.0212), (5, 0.0202, 0.0212), (60, 0.0202, None)]:
        reach.update(Limits(tpot_s=best_s), [0, 0], lambda _: True, now_s)
        assert reach.unreachable.tpot_s == shown_s


def test_another_revisions_record_does_not_replace_what_a_standby_has_learnt():
    learner = CapacityLearner("b", SCALING)
    learner.observe(reading([timing(10)] * 8), 10, 0)
    before = learner.capacity
    learner.restore(Learnt.from_json(VERSION_1))
    assert learner.capacity == before != VERSION_1["capacity"]


def test_version_1_of_the_stored_format_is_read_and_written():
    learnt = Learnt.from_json(VERSION_1)
    assert learnt.to_json() == VERSION_1
    learner = CapacityLearner("a", SCALING, learnt)
    assert (learner.capacity, learner.unreachable.tpot_s) == (42.5, 0.06)
    edited = Scaling(objective=LatencyObjective(2, 0.1))
    for other in (CapacityLearner("b", SCALING, learnt), CapacityLearner("a", edited, learnt)):
        assert (other.capacity, other.unreachable.tpot_s) == (42.5, None)


@pytest.mark.parametrize(
    "change", [{"version": 2}, {"capacity": 0}, {"capacity": math.nan}, {"fitMoments": [1]}]
)
def test_a_damaged_or_later_record_is_learnt_again(change):
    assert Learnt.from_json(VERSION_1 | change) is None


def test_files_are_kept_by_engine_and_bear_damage(tmp_path, caplog):
    learnt = Learnt.from_json(VERSION_1)
    LearntStore(tmp_path).save("n/a", "vllm", learnt)
    assert LearntStore(tmp_path).load("n/a", "vllm") == learnt
    assert LearntStore(tmp_path).load("n/a", "synthetic") is None
    (file,) = tmp_path.iterdir()
    file.write_bytes(b"\xff{")
    assert LearntStore(tmp_path).load("n/a", "vllm") is None
    LearntStore(file / "no folder").save("n/a", "vllm", learnt)
    assert "will not outlive a restart" in caplog.text


NUMBER = st.floats(0, MAX_REPORTED) | st.floats(0, 100) | st.just(0.0)
ANY_TIMING = st.builds(RequestTiming, NUMBER, NUMBER, st.none() | NUMBER, *[NUMBER] * 7)


@given(
    st.lists(st.lists(ANY_TIMING, min_size=1, max_size=2), min_size=1, max_size=3),
    st.integers(-1, 10**12),
    NUMBER,
    st.sampled_from([(2, None), (None, 0.05), (3600, 3600), (0.0001, 0.0001)]),
    st.sampled_from([1, 99, 100]),
    st.none() | st.lists(NUMBER, min_size=15, max_size=15),
)
def test_whatever_is_reported_or_stored_the_capacity_is_usable(
    reports, slots, kv_cache_tokens, limits, percent, moments
):
    stored = Learnt.from_json(VERSION_1 | {"fitMoments": moments})
    learner = CapacityLearner("a", Scaling(objective=LatencyObjective(*limits, percent)), stored)
    for index, timings in enumerate(reports):
        learner.observe(reading(8 * timings, 10, 0, slots, kv_cache_tokens), 10, 5 * index)
        assert 0.2 < learner.capacity < math.inf
    assert Learnt.from_json(json.loads(json.dumps(learner.learnt().to_json()))) == learner.learnt()
