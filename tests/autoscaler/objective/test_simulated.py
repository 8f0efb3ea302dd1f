"""Tests scaling to an objective as a whole, in the simulator."""

import json
from dataclasses import replace

import pytest

from loadtest.results import Objective
from loadtest.simulator.simulation import Simulation, SimulationSetup
from loadtest.workload import Lengths, ScheduledRequest, from_steps, parse_steps
from manifests.spec import LatencyObjective, Scaling, ServiceSpec
from serve.engines.profile import LatencyProfile
from tests.testbed.product import headrace, manifest, write

pytestmark = pytest.mark.heavy

OBJECTIVE = LatencyObjective(2, 0.04)
CHAT = Lengths(500, 300, 0.3)


def start(objective=OBJECTIVE, replicas=3, profile=None, **scaling):
    scaling = Scaling(**{"max_replicas": 30} | scaling, objective=objective)
    service = ServiceSpec("demo", "default", "demo", "", scaling)
    return Simulation(SimulationSetup(service, profile or LatencyProfile(), 30, replicas))


def run(simulation, steps, lengths=CHAT):
    """Runs more load, and returns the capacity after each second of it."""
    requests, duration_s = from_steps(parse_steps(steps), lengths, seed=int(simulation.now_s))
    simulation.schedule(r._replace(at_s=r.at_s + simulation.now_s) for r in requests)
    capacities = []
    for _ in range(int(duration_s)):
        simulation.step()
        capacities.append(simulation.learnt_target.learner.capacity)
    return capacities


def attainment(simulation, since_s):
    outcomes = [outcome for outcome in simulation.run.outcomes if outcome.at_s > since_s]
    return sum(map(Objective(2, 0.04).met_by, outcomes)) / len(outcomes)


@pytest.mark.parametrize(("sequence_s", "rate"), [(0.0002, 12), (0.002, 2)])
def test_the_objective_is_met_on_either_side_of_the_default_target(sequence_s, rate):
    simulation = start(profile=LatencyProfile(step_per_sequence_s=sequence_s))
    *_, capacity = run(simulation, f"10m@{rate}")
    assert (capacity > 30) if rate == 12 else (capacity < 8)
    assert attainment(simulation, since_s=120) >= 0.99
    assert simulation.fleet.size <= 5


def test_the_default_target_does_not_multiply_a_fleet_before_the_first_fit():
    simulation = start(LatencyObjective(2, 0.1), replicas=2)
    run(simulation, "2m@6", Lengths(200, 800))
    assert max(sample.desired for sample in simulation.run.samples) <= 3


@pytest.mark.parametrize(("metric", "target", "ceiling"), [("concurrency", 9, 9), ("rps", 1, 7.5)])
def test_a_stated_target_is_a_ceiling(metric, target, ceiling):
    simulation = start(replace(OBJECTIVE, target_is_ceiling=True), metric=metric, target=target)
    assert 0.85 * ceiling < run(simulation, "3m@4")[-1] <= ceiling


@pytest.mark.parametrize(
    ("clients", "tpot_s", "replicas", "most"),
    [(1, 0.05, 1, 1), (8, 0.12, 2, 2), (8, 0.06, 4, 4), (40, 0.5, 2, 3), (12, 0.005, 3, 6)],
)
def test_a_closed_loop_gets_what_it_needs_though_its_batch_never_varies(
    clients, tpot_s, replicas, most
):
    profile = LatencyProfile(step_s=0.01, step_per_sequence_s=0.02)
    simulation = start(LatencyObjective(None, tpot_s), replicas=1, profile=profile)
    simulation.set_clients(clients, lambda now_s: ScheduledRequest(now_s, 20, 30))
    run(simulation, "10m@0")
    assert any(simulation.learnt_target.learner.unreachable) == (tpot_s < 0.03)
    assert replicas <= simulation.fleet.size <= replicas + (tpot_s < 0.03)
    assert max(sample.desired for sample in simulation.run.samples) <= most


def test_the_first_real_load_after_lone_requests_does_not_take_the_maximum():
    simulation = start(replicas=1)
    simulation.set_clients(1, lambda now_s: ScheduledRequest(now_s, 500, 50))
    run(simulation, "1m@0")
    simulation.set_clients(0, None)
    run(simulation, "1m@0,3m@6")
    assert max(sample.desired for sample in simulation.run.samples) <= 5


def test_a_ramp_is_given_more_headroom_than_a_steady_rate():
    steady, rising = start(), start()
    for simulation in (steady, rising):
        run(simulation, "3m@12,7m@8")
    assert run(rising, "7m@6-12")[-1] < 0.9 * run(steady, "7m@12")[-1]


def test_longer_prompts_lower_the_capacity_within_a_minute_or_two():
    simulation = start()
    *_, before = run(simulation, "4m@6")
    *_, after = run(simulation, "90s@6", CHAT._replace(prompt_tokens=3000))
    assert after < before / 2


@pytest.mark.parametrize("upset", ["burst@400,5m@8", "60s@40,5m@8", "10m@0,5m@8"])
def test_a_burst_or_a_cold_start_is_seen_by_users_and_leaves_the_capacity(upset):
    simulation = start(min_replicas=0)
    *_, before = run(simulation, "5m@8")
    capacities = run(simulation, upset)
    assert simulation.learnt_target.learner.attainment.share < 0.97
    assert min(capacities) > 0.8 * before
    assert capacities[-1] > 0.9 * before


def test_a_steady_service_stores_next_to_nothing_and_a_restart_keeps_the_capacity():
    simulation, stored = start(), set()
    run(simulation, "5m@8")
    for _ in range(20):
        *_, before = run(simulation, "1m@8")
        stored.add(simulation.learnt_target.stored)
    assert len(stored) <= 3
    simulation.restart_autoscaler()
    first, *_, last = run(simulation, "3m@1")
    assert first == pytest.approx(before, rel=0.15)
    assert last > 24  # a load this light would by itself vouch for no more than 16


@pytest.mark.parametrize(
    ("objective", "lengths", "best"),
    [
        (LatencyObjective(2, 0.01), CHAT, (0, 0.0202)),
        (LatencyObjective(0.02), CHAT._replace(spread=0), (0.0702, 0)),
        (LatencyObjective(0.15), CHAT._replace(spread=0.8), (0.24, 0)),  # only long prompts
    ],
)
def test_an_objective_that_cannot_be_met_does_not_take_the_maximum(objective, lengths, best):
    simulation = start(objective)
    run(simulation, "10m@6", lengths)
    found_s = [best_s or 0 for best_s in simulation.learnt_target.learner.unreachable]
    assert found_s == pytest.approx(best, rel=0.2)
    assert simulation.fleet.size <= 4
    assert max(sample.desired for sample in simulation.run.samples) < 15


def near_the_idle_latency(objective, rate, seed, max_replicas=40):
    """Runs five minutes from one replica, which takes 20.2 ms a token while it is idle."""
    simulation = start(objective, replicas=1, max_replicas=max_replicas)
    simulation.schedule(from_steps(parse_steps(f"5m@{rate}"), Lengths(256, 128, 0.3), seed)[0])
    marks = []
    for _ in range(300):
        simulation.step()
        marks.append(any(simulation.learnt_target.learner.unreachable))
    return simulation, marks


@pytest.mark.parametrize(("rate", "seed", "most"), [(8, 1, 40), (8, 2, 40), (2, 3, 40), (8, 1, 4)])
def test_a_limit_just_out_of_reach_does_not_take_the_maximum(rate, seed, most):
    simulation, marks = near_the_idle_latency(LatencyObjective(None, 0.02), rate, seed, most)
    assert marks == sorted(marks) and marks[-1]
    assert max(sample.desired for sample in simulation.run.samples) <= 8
    assert simulation.fleet.size == 1


@pytest.mark.parametrize(("rate", "seed", "tpot_s"), [(8, 1, 0.021), (2, 3, 0.021), (4, 1, 0.0205)])
def test_a_limit_just_within_reach_is_met(rate, seed, tpot_s):
    simulation, marks = near_the_idle_latency(LatencyObjective(None, tpot_s), rate, seed)
    late = [outcome for outcome in simulation.run.outcomes if outcome.at_s > 200]
    assert not any(marks)
    assert sum(outcome.per_token_s <= tpot_s for outcome in late) >= 0.99 * len(late)


def test_a_limit_just_under_the_longest_prompts_stays_out_of_reach():
    _, marks = near_the_idle_latency(LatencyObjective(0.064), rate=4, seed=2)
    assert marks == sorted(marks) and marks[-1]


def test_requests_that_time_out_in_the_queue_are_misses():
    scaling = Scaling(0, 5, objective=LatencyObjective(30))
    service = ServiceSpec("demo", "default", "demo", "", scaling, timeout_s=10)
    simulation = Simulation(SimulationSetup(service, LatencyProfile(), 60))
    run(simulation, "100s@2,20s@0", Lengths(64, 8))
    outcomes = simulation.run.outcomes
    answered = sum(not outcome.failure for outcome in outcomes) / len(outcomes)
    assert answered < 0.6
    assert simulation.learnt_target.learner.attainment.share == pytest.approx(answered, abs=0.01)


def test_container_concurrency_bounds_the_capacity():
    service = ServiceSpec(
        "demo", "default", "demo", "", Scaling(1, 30, target=2, objective=LatencyObjective(0.5))
    )
    setup = SimulationSetup(replace(service, container_concurrency=2), LatencyProfile(), 30, 8)
    assert run(Simulation(setup), "3m@3", Lengths(256, 128, 0.3))[-1] < 2


def test_an_objective_comes_within_reach_again_when_prompts_shorten():
    simulation = start(LatencyObjective(0.3))
    run(simulation, "2m@2", Lengths(4000, 100))
    assert any(simulation.learnt_target.learner.unreachable)
    run(simulation, "2m@2", Lengths(200, 100))
    assert not any(simulation.learnt_target.learner.unreachable)


def test_simulate_judges_by_the_manifests_objective_unless_options_say_otherwise(tmp_path):
    metadata = {"annotations": {"headrace.dev/slo-tpot": "10ms"}}
    file = write(tmp_path / "m.yaml", manifest(metadata=metadata, maxReplicas=9))
    done = headrace("simulate", file, "--steps=1m@2", "--json")
    assert json.loads(done.stdout)["slo_attainment"] == 0
    assert "no number of replicas can meet" in done.stderr
    done = headrace("simulate", file, "--steps=1m@2", "--json", "--slo-tpot=1s")
    assert json.loads(done.stdout)["slo_attainment"] == 1
