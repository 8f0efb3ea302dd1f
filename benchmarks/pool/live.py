"""Serves six models on two pretend GPUs, moves the demand between them, and simulates the same.

python -m benchmarks.pool.live build/demo-pool
"""

import asyncio
import csv
import json
import re
import statistics
import sys
import tempfile
from pathlib import Path

import aiohttp

from benchmarks.policy.report import print_table
from loadtest.generator.client import LoadTarget
from loadtest.generator.generator import LoadGenerator
from loadtest.results import Objective, Run
from loadtest.workload import Lengths, Workload, from_steps, parse_steps
from tests.testbed import PROJECT, isolate
from tests.testbed.product import Up, headrace, metric, up

_MANIFESTS = PROJECT / "manifests/examples/pool.yaml"
_GPUS = "--gpus=2"
_OBJECTIVE = Objective(first_token_s=5)
_STEPS = {
    "code": "25s@1,110s@0,25s@1",
    "search": "5s@0,20s@1",
    "chat": "45s@0,15s@1,30s@8,20s@1",
    "summarize": "50s@0,10s@1",
    "translate": "100s@0,20s@1",
    "classify": "140s@0,20s@1",
}


async def send_load(system: Up, workloads: dict[str, Workload]) -> dict[str, Run]:
    """Sends each model its load, and prints who holds the GPUs whenever that changes."""
    async with aiohttp.ClientSession() as session:
        generators = {
            name: LoadGenerator(session, LoadTarget(system.url, name), 1, name)
            for name in workloads
        }
        loads = asyncio.gather(*(g.open_loop(workloads[name]) for name, g in generators.items()))
        shown = ""
        while not loads.done():
            async with session.get(f"{system.admin_url}/status") as response:
                line = describe(await response.json())
            if line != shown:
                print(f"{generators['chat'].elapsed_s:4.0f} s  {(shown := line)}")
            await asyncio.wait([loads], timeout=1)
        await loads
    return {name: generator.run for name, generator in generators.items()}


def describe(services: list[dict]) -> str:
    holders = [
        service["name"] + ("" if service["needed"] else " (kept)")
        for service in services
        for _ in range(service["gpus"])
    ]
    waiters = [service["name"] for service in services if service["waiting_for_gpus"]]
    return f"GPUs: {', '.join(holders) or 'free':42} waiting: {', '.join(waiters) or 'nobody'}"


def save_trace(workloads: dict[str, Workload], path: Path) -> None:
    rows = [(*r[:3], name) for name, workload in workloads.items() for r in workload.requests]
    with path.open("w", newline="") as file:
        header = ("t_s", "prompt_tokens", "output_tokens", "model")
        csv.writer(file).writerows([header, *sorted(rows)])


def main(out: Path) -> None:
    isolate()
    out.mkdir(parents=True, exist_ok=True)
    workloads = {
        name: from_steps(parse_steps(steps), Lengths(100, 100), seed)
        for seed, (name, steps) in enumerate(_STEPS.items())
    }
    with (
        tempfile.TemporaryDirectory() as cache,
        up(_MANIFESTS, _GPUS, env={"XDG_CACHE_HOME": cache}) as system,
    ):
        system.wait_for("classify", desired=0)
        runs = asyncio.run(send_load(system, workloads))
        gpu_seconds = metric(system.admin_url, "headrace_autoscaler_gpu_seconds_total")
        preemptions = metric(system.admin_url, "headrace_autoscaler_preemptions_total")
        starts_s = map(float, re.findall(r"is ready after ([\d.]+) s", system.output))
    save_trace(workloads, out / "trace.csv")
    options = [f"--trace={out}/trace.csv", f"--cold-start={statistics.mean(starts_s):.1f}"]
    options += [f"--slo-ttft={_OBJECTIVE.first_token_s}", f"--report={out}/report.html", "--json"]
    simulated = json.loads(headrace("simulate", _MANIFESTS, _GPUS, *options).stdout)

    outcomes = [outcome for run in runs.values() for outcome in run.outcomes]
    live = {
        "requests": len(outcomes),
        "failed": sum(bool(outcome.failure) for outcome in outcomes),
        "slo_attainment": statistics.mean(map(_OBJECTIVE.met_by, outcomes)),
        "gpu_seconds": gpu_seconds,
        "preempted_replicas": preemptions,
    }
    simulated["preempted_replicas"] = sum(s["preempted_replicas"] for s in simulated["services"])
    print()
    rows = ([key, f"{value:.4g}", f"{simulated[key]:.4g}"] for key, value in live.items())
    print_table(["", "Live", "Simulated"], rows)
    print(f"The simulation's report is {out}/report.html")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
