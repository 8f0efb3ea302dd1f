"""The search for the smallest pool."""

import pytest

from loadtest import pool_planner
from loadtest.pool_planner import make_pool_plan
from loadtest.results import Objective
from loadtest.workload import ScheduledRequest, Workload
from tests.loadtest.fleets import gpu_setup, steps_for

pytestmark = pytest.mark.heavy

IN_TURN = steps_for(a="20s@1", b="100s@0,20s@1", c="200s@0,20s@1", idle="1s@0")


def plan_for(setups, draw, ttft_s=15, seeds=range(2)):
    objectives = {setup.service.key: Objective(ttft_s) for setup in setups}
    return make_pool_plan(setups, draw, objectives, 8, seeds, margin=0.5)


def test_services_that_are_busy_in_turn_need_one_replicas_gpus():
    setups = [gpu_setup("a", gpus=2), gpu_setup("b"), gpu_setup("c"), gpu_setup("idle")]
    plan = plan_for(setups, IN_TURN)
    assert (plan.best.gpus, plan.alone.gpus, plan.fixed.gpus) == (2, 4, 5)
    assert plan.best.gpu_seconds < plan.alone.gpu_seconds < plan.fixed.gpu_seconds
    assert plan.best.gpu_seconds == sum(service.gpu_seconds for service in plan.services)
    assert (plan.best.seeds, plan.checks.confirm_seeds, plan.checks.shuffled) == (2, [1], False)
    assert all(service.slo_met for service in plan.services)


def test_the_answer_holds_on_a_later_seed_that_needs_more():
    together = steps_for(a="60s@1", b="60s@1")
    in_turn = steps_for(a="20s@1", b="100s@0,20s@1")

    def draw(seed):
        return (together if seed == 2 else in_turn)(seed)

    setups = [gpu_setup("a"), gpu_setup("b")]
    assert plan_for(setups, draw, seeds=range(2)).best.gpus == 1
    plan = plan_for(setups, draw, seeds=range(3))
    assert plan.best.gpus == 2
    assert [(tried.gpus, bool(tried.missed_by)) for tried in plan.curve] == [(1, True), (2, False)]


def test_a_size_that_misses_between_two_that_hold_is_not_the_answer():
    holding = {0: {3, 4, 6, 7, 8}, 1: {5, 6, 7, 8}}

    def run(size, seed):
        return pool_planner._Trial({}, None if size in holding[seed] else "a")

    assert pool_planner._smallest_on_all_seeds(run, [0, 1], 1, 8, 16)[0] == 6
    assert pool_planner._smallest_on_all_seeds(run, [0, 1], 1, 1, 5) is None


def test_a_recording_is_shuffled_on_later_seeds():
    recorded = Workload([ScheduledRequest(at_s, 1 + at_s, 5) for at_s in range(9)], 9)
    setups = [gpu_setup("a"), gpu_setup("b")]
    plan = plan_for(setups, lambda _: {"default/a": recorded, "default/b": recorded})
    assert plan.checks.shuffled


@pytest.mark.parametrize(
    ("setup", "steps", "ttft_s", "expected"),
    [
        (gpu_setup("a"), "20s@1", 2, "no ready replica, and a start takes 5 s; set minReplicas: 1"),
        (gpu_setup("a", 1, 1, 1, container_concurrency=1), "20s@4", 2, "maxReplicas of 1; raise"),
        (gpu_setup("a", 1, 1, 8, container_concurrency=1), "4s@8", 1, "were starting"),
        (gpu_setup("a", 1, 1), "20s@1", 0.001, "Even 8 fixed replicas miss it"),
    ],
    ids=["cold start", "maximum", "growth", "too slow"],
)
def test_a_miss_with_gpus_to_spare_is_explained(setup, steps, ttft_s, expected):
    plan = plan_for([setup, gpu_setup("idle")], steps_for(a=steps, idle="1s@0"), ttft_s)
    missing, idle = plan.services
    assert (plan.best, plan.alone, missing.slo_met, idle.problem) == (None, None, False, None)
    assert expected in missing.problem
