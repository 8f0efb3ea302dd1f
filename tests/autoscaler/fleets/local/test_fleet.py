"""Tests that an exception for one service or replica of a machine touches no other."""

import asyncio
import os
import sys
from contextlib import asynccontextmanager, closing

import aiohttp
import pytest

from autoscaler.fleets.interface import Access
from autoscaler.fleets.local.fleet import LocalFleet
from autoscaler.fleets.local.learnt_store import LearntStore
from autoscaler.fleets.local.machine import Machine
from autoscaler.fleets.local.process import Launcher
from autoscaler.fleets.local.run_dir import LocalService, RunDir
from autoscaler.policy.decision import Decision
from autoscaler.probe import Prober
from autoscaler.revisions import ServiceDecision
from manifests.spec import Scaling, ServiceSpec

SLEEP = [sys.executable, "-c", "import time; time.sleep(600)"]


def served(name, keys=None):
    return LocalService(ServiceSpec(name, "n", name, "/m", Scaling(0, 3)), Access(keys))


@asynccontextmanager
async def two_services(folder):
    run_dir, machine = RunDir(folder), Machine("synthetic")
    run_dir.save_services([served("bad"), served("good")])
    reading_end, writing_end = os.pipe()
    launcher = Launcher(SLEEP, run_dir, machine, "token", reading_end)
    try:
        async with aiohttp.ClientSession() as session, asyncio.timeout(120):
            with closing(Prober(session)) as prober:
                yield LocalFleet(run_dir, machine, launcher, prober, LearntStore(folder), "token")
    finally:
        os.close(writing_end)  # which kills the replicas
        os.close(reading_end)


async def scale_all(fleet, count):
    for state in (await fleet.observe(idle=set())).states.values():
        fleet.reconcile(state, ServiceDecision(Decision(count, "")), None)
    return (await fleet.observe(idle=set())).states


def fail_for_bad(monkeypatch, owner, method):
    original = getattr(owner, method)

    def failing(self, named, *args):
        if "n/bad" in (getattr(named, "key", None), getattr(named, "service_key", None)):
            raise ValueError("a bug")
        return original(self, named, *args)

    monkeypatch.setattr(owner, method, failing)


async def test_a_service_that_cannot_be_read_stays_as_it_is_with_its_new_keys(
    tmp_path, monkeypatch
):
    async with two_services(tmp_path) as fleet:
        await scale_all(fleet, 1)
        fail_for_bad(monkeypatch, Machine, "fit")
        RunDir(tmp_path).save_services([served("bad", keys=()), served("good")])
        bad, good = (await scale_all(fleet, 2)).values()
        assert (len(bad.replicas), bad.access.keys, len(good.replicas)) == (1, (), 2)
        assert "ValueError: a bug" in bad.problem and not good.problem
        monkeypatch.undo()
        bad, _ = (await fleet.observe(idle=set())).states.values()
        assert (len(bad.replicas), bad.problem) == (1, "")


@pytest.mark.parametrize("method", ["start", "reap"])
async def test_a_replica_that_cannot_be_started_or_reaped_holds_up_no_other(
    method, tmp_path, monkeypatch, caplog
):
    async with two_services(tmp_path) as fleet:
        fail_for_bad(monkeypatch, Launcher, method)
        bad, good = (await scale_all(fleet, 1)).values()
        assert (len(good.replicas), good.problem) == (1, "")
        assert "a bug" in bad.problem + caplog.text
