"""Runs the chaos test on a real S3 server, `headrace up`, and two versions of a tiny model."""

import random
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import httpx

from benchmarks.chaos.clients import Users, answers_of, make_questions
from benchmarks.chaos.faults import MIN_REPLICAS, Faults, write_manifest
from tests.testbed import models, s3
from tests.testbed.product import Up, replica, up
from tests.testbed.proxy import proxy_to
from tests.testbed.waiting import free_port

_MAX_GAP_S = 2.0  # between two faults; to replace a replica takes several times as long


@dataclass
class ChaosResult:
    """What one run did, and which answers were wrong."""

    requests: int = 0
    resumed: int = 0
    retried: int = 0
    failures: list[str] = field(default_factory=list)
    faults: Counter[str] = field(default_factory=Counter)
    overlapping: int = 0  # faults that came before the system had recovered from the last
    # Of the gateway and the autoscaler, after each round since they were last restarted.
    resident_mib: dict[str, list[float]] = field(default_factory=dict)


def run_chaos(folder: Path, seed: int, requests: int) -> ChaosResult:
    """Injects rounds of every fault until so many requests are done. Raises if one is leaked."""
    questions, result, rng = make_questions(seed), ChaosResult(), random.Random(seed)
    with ExitStack() as stack:
        server = stack.enter_context(s3.running(folder))
        bucket, uris, answers_by_version = server.new_bucket(), [], []
        for version in range(2):
            model = models.save_tiny(folder / f"model-{version}", seed=version)
            uris.append(bucket.put_folder(model.name, model))
            with replica(model, "--engine=transformers") as undisturbed:
                answers_by_version.append(answers_of(undisturbed.url, questions))
        port = free_port()
        open_s3, s3_open = partial(proxy_to, server.port, own_port=port), ExitStack()
        stack.enter_context(s3_open).enter_context(open_s3())
        env = server.env | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
        file = write_manifest(folder / "demo.yaml", uris[0])
        env["XDG_CACHE_HOME"] = str(folder / "cache")
        system = stack.enter_context(up(file, "--engine=transformers", env=env))
        system.wait_for(ready=MIN_REPLICAS)
        expected = {
            question: answers
            for question, *answers in zip(questions, *answers_by_version, strict=True)
        }
        users = Users(system.url, expected, seed)
        faults = Faults(system, users, file, uris, open_s3, s3_open, rng)
        with users.asking():
            while not result.faults or users.requests < requests:
                # The second half restarts neither process, so that a memory leak would show.
                restarts = users.requests <= requests / 2 or not result.faults
                _run_round(faults, rng, result, restarts=restarts)
        system.wait_until(lambda: _nothing_in_flight(system), "every count to be back at zero")
        (billed,) = httpx.get(f"{system.admin_url}/usage").json()
        for count in ("requests", "prompt_tokens", "completion_tokens"):
            if billed[count] != (counted := getattr(users, count)):
                users.failures.append(f"{billed[count]} {count} were billed, and not {counted}")
        result.resumed = system.output.count("resuming its answer")
        result.retried = system.output.count("trying again")
    result.requests, result.failures = users.requests, users.failures
    return result


def _run_round(faults: Faults, rng: random.Random, result: ChaosResult, *, restarts: bool) -> None:
    """Injects every fault, in two groups. Those of one group overlap."""
    deaths = [faults.kill_replica, faults.kill_two_replicas, faults.freeze_replica]
    always: list[Callable[[], None]] = [faults.scale]
    if restarts:
        always += [faults.restart_gateway, faults.kill_autoscaler]
    # No replica is killed while the weights change: the last with the old ones would cut streams.
    for group in (
        [*deaths, faults.roll_out_variable, faults.cut_off_s3, *always],
        [faults.roll_out_weights, *always],
    ):
        for fault in rng.sample(group, len(group)):
            result.overlapping += not faults.has_recovered()
            fault()
            result.faults[fault.__name__] += 1
            time.sleep(rng.uniform(0, _MAX_GAP_S))
        faults.recover()
    for command in ("gateway", "autoscaler"):
        if restarts:
            result.resident_mib[command] = []
        result.resident_mib[command].append(faults.process(command).memory_info().rss / 2**20)


def _nothing_in_flight(system: Up) -> bool:
    status = system.status()
    on_replicas = (httpx.get(f"{r['url']}/status").json()["running"] for r in status["replicas"])
    return status["running"] == status["queued"] == 0 and not any(on_replicas)
