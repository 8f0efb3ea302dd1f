"""Measures the simulator's accuracy and speed, and how many streams the load generator can hold.

python -m benchmarks.simulator [agreement] [transformers] [speed] [streams]
"""

import itertools
import json
import os
import re
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

from loadtest.simulator.simulation import SimulationSetup, simulate
from loadtest.workload import Lengths, from_steps, parse_steps
from manifests.spec import Scaling, ServiceSpec
from serve.engines.profile import LatencyProfile
from tests.testbed import TESTBED, isolate
from tests.testbed.models import download_real
from tests.testbed.product import headrace, manifest, replica, up, write


def headrace_json(*args):
    return json.loads(headrace(*args, "--json").stdout)


def agreement(folder):
    """Compares one load, run live on the synthetic engine, with its simulation."""
    profile = '--profile={"start_s": 10, "step_s": 0.04, "step_per_sequence_s": 0.001}'
    scaling = {"maxReplicas": 6, "scaleTarget": 4, "containerConcurrency": 8}
    file = write(folder / "m.yaml", manifest(model={"args": [profile]}, **scaling))
    load = ["--steps=20s@0.5,60s@4,70s@0.5", "--output-tokens=80", "--slo-ttft=2s"]
    with up(file, "--engine=synthetic") as system:
        system.wait_for(ready=1)
        live = headrace_json(
            "load", system.url, "--model=demo", f"--admin-url={system.admin_url}", *load
        )
        # The first replica starts before the load, and pays for imports that the others share.
        _, *starts_s = map(float, re.findall(r"is ready after ([\d.]+) s", system.output))
    start_s = round(statistics.mean(starts_s), 1)
    simulated = headrace_json("simulate", file, f"--cold-start={start_s}", *load)
    print(f"a start took {start_s} s")
    for key in ("replica_seconds", "slo_attainment", "peak_replicas"):
        print(f"{key}: live {live[key]:.3f}, simulated {simulated[key]:.3f}")


def transformers(folder):
    """Fits a profile by a sweep, and compares it with the real engine under another load."""
    lengths, profile = ["--prompt-tokens=64", "--output-tokens=32"], folder / "profile.json"
    load = ["--steps=60s@1", "--spread=0.4", *lengths]
    model, one_thread = download_real(TESTBED / "models"), {"OMP_NUM_THREADS": "1"}
    with replica(model, "--engine=transformers", env=one_thread) as server:
        command = ["load", server.url, "--model=demo", "--completions"]
        sweep = [
            "--sweep",
            "--concurrency=8",
            "--duration=8s",
            "--slo-ttft=1m",
            f"--profile={profile}",
        ]
        fitted = headrace_json(*command, *sweep, *lengths)
        live = headrace_json(*command, *load)
    simulated = headrace_json(
        "simulate", write(folder / "m.yaml", manifest()), f"--profile={profile}", *load
    )
    print(f"the fit's worst error in time per token: {fitted['profile_error']:.0%}")
    for key, rank in itertools.product(("ttft_s", "tpot_s", "e2e_s"), ("p50", "p90")):
        print(f"{key} {rank}: live {live[key][rank]:.3f}, simulated {simulated[key][rank]:.3f}")


def speed(folder):
    """Measures the requests simulated in a second of CPU."""
    service = ServiceSpec("bench", "default", "bench", "", Scaling(1, 64))
    for repeat in (2, 20):
        workload = from_steps(parse_steps("300s@10,300s@60") * repeat, Lengths(spread=0.5), 0)
        rates = []
        for _ in range(3):
            began_s = time.process_time()
            simulate(SimulationSetup(service, LatencyProfile(), 120), workload)
            rates.append(len(workload.requests) / (time.process_time() - began_s))
        print(f"{len(workload.requests):,} requests: {statistics.median(rates):,.0f} a second")


def streams(folder):
    """Measures the generator's CPU with 2,000 open streams of 5 tokens a second."""
    profile = {"step_s": 0.2, "step_per_sequence_s": 0, "max_sequences": 4096}
    load = ["--concurrency=2000", "--duration=1s", "--prompt-tokens=4", "--output-tokens=150"]
    with replica("none", "--engine=synthetic", "--", f"--profile={json.dumps(profile)}") as server:
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        summary = headrace_json("load", server.url, "--model=demo", *load)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu_s = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    share = cpu_s / summary["duration_s"]
    print(f"{summary['requests']} streams, {summary['failed']} failed, {share:.0%} of a core")


if __name__ == "__main__":
    isolate()
    parts = {part.__name__: part for part in (agreement, transformers, speed, streams)}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        for name in sys.argv[1:] or parts:
            print(f"== {name}")
            parts[name](Path(scratch))
