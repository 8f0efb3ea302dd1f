"""Runs the chaos test on a real S3 server, `headrace up`, and two revisions of a tiny model."""

import random
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import httpx

from benchmarks.chaos.clients import Users, answers_of, make_questions
from benchmarks.chaos.faults import Faults, write_manifest
from tests.testbed import models, s3
from tests.testbed.product import Up, replica, up
from tests.testbed.proxy import proxy_to
from tests.testbed.waiting import free_port

_REPLICA_FAULTS = ["kill_replica", "freeze_replica", "scale", "roll_out", "cut_off_s3"]
_RESTARTS = ["restart_gateway", "kill_autoscaler"]


@dataclass
class ChaosResult:
    """What one run did, and which answers were wrong."""

    streams: int = 0
    resumed: int = 0
    failures: list[str] = field(default_factory=list)
    faults: Counter[str] = field(default_factory=Counter)
    # Of the gateway and the autoscaler, after each round since they were last restarted.
    resident_mib: dict[str, list[float]] = field(default_factory=dict)


def run_chaos(folder: Path, seed: int, streams: int) -> ChaosResult:
    """Injects rounds of every fault until `streams` are done. Raises if a request is leaked."""
    questions, result, rng = make_questions(seed), ChaosResult(), random.Random(seed)
    with ExitStack() as stack:
        server = stack.enter_context(s3.running(folder))
        bucket, uris, answers_by_revision = server.new_bucket(), [], []
        for version in range(2):
            model = models.save_tiny(folder / f"model-{version}", seed=version)
            uris.append(bucket.put_folder(model.name, model))
            with replica(model, "--engine=transformers") as undisturbed:
                answers_by_revision.append(answers_of(undisturbed.url, questions))
        port = free_port()
        open_s3, s3_open = partial(proxy_to, server.port, own_port=port), ExitStack()
        stack.enter_context(s3_open).enter_context(open_s3())
        env = server.env | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
        file = write_manifest(folder / "demo.yaml", uris[0])
        env["XDG_CACHE_HOME"] = str(folder / "cache")
        system = stack.enter_context(up(file, "--engine=transformers", env=env))
        system.wait_for(ready=2)
        expected = {
            question: answers
            for question, *answers in zip(questions, *answers_by_revision, strict=True)
        }
        users = Users(system.url, expected, seed)
        faults = Faults(system, users, file, uris, s3_open, open_s3, seed)
        with users.asking():
            while not result.faults or users.streams < streams:
                # The second half restarts neither process, so that a memory leak would show.
                restarting = users.streams <= streams / 2 or not result.faults
                names = _REPLICA_FAULTS + _RESTARTS if restarting else _REPLICA_FAULTS
                for name in rng.sample(names, len(names)):
                    faults.settle()
                    getattr(faults, name)()
                    result.faults[name] += 1
                faults.settle()
                for command in ("gateway", "autoscaler"):
                    if restarting:
                        result.resident_mib[command] = []
                    resident_mib = faults.process(command).memory_info().rss / 2**20
                    result.resident_mib[command].append(resident_mib)
        system.wait_until(lambda: _nothing_in_flight(system), "every count to be back at zero")
        result.resumed = system.output.count("resuming its answer")
    result.streams, result.failures = users.streams, users.failures
    return result


def _nothing_in_flight(system: Up) -> bool:
    status = system.status()
    on_replicas = (httpx.get(f"{r['url']}/status").json()["running"] for r in status["replicas"])
    return status["running"] == status["queued"] == 0 and not any(on_replicas)
