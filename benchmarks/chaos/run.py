"""One seeded run: a real S3 server, `headrace up`, and a tiny real model in two revisions."""

import random
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import httpx

from benchmarks.chaos.clients import Users, answers_of, questions
from benchmarks.chaos.faults import Faults, write_manifest
from tests.testbed import models, s3
from tests.testbed.product import Up, replica, up
from tests.testbed.proxy import proxy_to
from tests.testbed.waiting import free_port

_ON_REPLICAS = ["kill_replica", "freeze_replica", "scale", "roll_out", "take_s3_away"]
_RESTARTS = ["restart_gateway", "kill_autoscaler"]


@dataclass
class Outcome:
    streams: int = 0
    resumed: int = 0
    failures: list[str] = field(default_factory=list)
    faults: Counter[str] = field(default_factory=Counter)
    # Of the gateway and the autoscaler, after each round since they were last restarted.
    resident_mib: dict[str, list[float]] = field(default_factory=dict)


def run_chaos(folder: Path, seed: int, streams: int) -> Outcome:
    """Rounds of every fault, until `streams` are done. Raises if a count stays above zero."""
    asked, outcome, dice = questions(seed), Outcome(), random.Random(seed)
    with ExitStack() as stack:
        server = stack.enter_context(s3.running(folder))
        bucket, uris, right = server.new_bucket(), [], []
        for version in range(2):
            model = models.save_tiny(folder / f"model-{version}", seed=version)
            uris.append(bucket.put_folder(model.name, model))
            with replica(model, "--engine=transformers") as undisturbed:
                right.append(answers_of(undisturbed.url, asked))
        port = free_port()
        open_s3, s3_open = partial(proxy_to, server.port, own_port=port), ExitStack()
        stack.enter_context(s3_open).enter_context(open_s3())
        env = server.env | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}"}
        file = write_manifest(folder / "demo.yaml", uris[0])
        env["XDG_CACHE_HOME"] = str(folder / "cache")
        system = stack.enter_context(up(file, "--engine=transformers", env=env))
        system.wait_for(ready=2)
        users = Users(system.url, {q: list(a) for q, *a in zip(asked, *right, strict=True)}, seed)
        faults = Faults(system, users, file, uris, s3_open, open_s3, seed)
        with users.asking():
            while not outcome.faults or users.streams < streams:
                # The last half restarts neither, so that a leak in them would show.
                restarts = _RESTARTS if users.streams <= streams / 2 or not outcome.faults else []
                for name in dice.sample(_ON_REPLICAS + restarts, len(_ON_REPLICAS + restarts)):
                    faults.settle()
                    getattr(faults, name)()
                    outcome.faults[name] += 1
                faults.settle()
                for part in ("gateway", "autoscaler"):
                    sizes = [] if restarts else outcome.resident_mib[part]
                    outcome.resident_mib[part] = [
                        *sizes,
                        faults.process(part).memory_info().rss / 2**20,
                    ]
        system.wait_until(lambda: _nothing_in_flight(system), "every count to be back at zero")
        outcome.resumed = system.output.count("resuming its answer")
    outcome.streams, outcome.failures = users.streams, users.failures
    return outcome


def _nothing_in_flight(system: Up) -> bool:
    status = system.status()
    on_replicas = (httpx.get(f"{r['url']}/status").json()["running"] for r in status["replicas"])
    return status["running"] == status["queued"] == 0 and not any(on_replicas)
