"""Runs the simulation, and checks that it replays and that it finds faults that are put in."""

import os
import subprocess
import sys
from collections import Counter

import pytest

from serve.gateway import failover, poison
from serve.gateway.fair_queue import ModelId
from serve.gateway.queue import ServiceQueue
from tests.simulation.world import simulate

pytestmark = pytest.mark.heavy


def first_violation(containing):
    found = (v for seed in range(1, 9) for v in simulate(seed, 4000).violations if containing in v)
    return next(found, None)


def test_every_request_ends_once_and_rightly_under_every_kind_of_fault():
    faults = Counter()
    for seed in (1, 2):
        report = simulate(seed, 8000)
        assert report.violations == [], f"seed {seed}"
        assert report.outcomes["answered"] > 7000
        faults += report.faults
    assert len(faults) == 11


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(101, 151))
def test_a_million_requests(seed):
    assert simulate(seed, 20_000).violations == []


def test_a_seed_replays_in_another_process():
    def report(hash_seed):
        command = [sys.executable, "-m", "tests.simulation", "--seed=3", "--requests=2000"]
        env = os.environ | {"PYTHONHASHSEED": hash_seed}
        return subprocess.run(command, env=env, capture_output=True, check=True).stdout

    assert report("1") == report("2")


def test_it_finds_a_single_retry_that_goes_to_a_dying_sibling(monkeypatch):
    monkeypatch.setattr(failover, "RETRY_DELAY_S", 0)
    monkeypatch.setattr(
        poison, "has_retries_left", lambda attempt, _: attempt.had_output or not attempt.previous
    )
    assert first_violation("replica_failed")


def test_it_finds_streams_that_are_cut_in_a_rollout_of_the_same_weights(monkeypatch):
    update = ServiceQueue.update

    def without_draining(queue, route, now_s):
        update(queue, route.model_copy(update={"draining": ()}), now_s)

    monkeypatch.setattr(ServiceQueue, "update", without_draining)
    monkeypatch.setattr(ModelId, "from_endpoint", lambda e: ModelId(e.revision, "", ""))
    assert first_violation("stream_cut")


def test_it_finds_a_slot_that_is_never_released(monkeypatch):
    release = ServiceQueue.release

    def leaky(queue, request, now_s, *, completed):
        if request.number != 100:
            release(queue, request, now_s, completed=completed)

    monkeypatch.setattr(ServiceQueue, "release", leaky)
    assert any("still holds" in violation for violation in simulate(1, 1000).violations)
