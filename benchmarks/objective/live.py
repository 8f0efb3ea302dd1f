"""Scales the transformers engine to a latency objective under `headrace up`, and prints its course.

python -m benchmarks.objective.live
"""

import json
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

from tests.testbed import TESTBED, isolate
from tests.testbed.models import download_real
from tests.testbed.product import headrace, manifest, up, write

OBJECTIVE = {"slo-ttft": "3s", "slo-tpot": "200ms", "slo-percent": "90"}
# Each phase has its steps, and the tokens of its prompts and of its answers.
PHASES = (("90s@0.5", 24, 24), ("60s@0.5-1.5,90s@1.5", 24, 24), ("120s@0.4", 160, 24))
PRINT_EVERY_S = 20


def run_phase(system, steps, prompt_tokens, output_tokens):
    load = [f"--steps={steps}", f"--prompt-tokens={prompt_tokens}", "--spread=0.2"]
    load += [f"--output-tokens={output_tokens}", f"--admin-url={system.admin_url}"]
    load += [f"--{name}={value}" for name, value in OBJECTIVE.items()]
    print(f"== {steps}, {prompt_tokens} tokens in and {output_tokens} out", flush=True)
    began_s = time.monotonic()
    with ThreadPoolExecutor(1) as pool:
        command = pool.submit(
            headrace, "load", system.url, "--model=demo", "--completions", "--json", *load
        )
        while wait([command], PRINT_EVERY_S).not_done:
            status = system.status()
            learnt = {key: status["objective"][key] for key in ("capacity", "attainment")}
            counts = {key: status[key] for key in ("desired", "ready", "running")}
            print(f"{time.monotonic() - began_s:4.0f} s  {counts | learnt}", flush=True)
    done = command.result()
    if not done.stdout:  # the exit code does not tell, since a missed objective also gives 1
        raise SystemExit(f"headrace load failed: {done.stderr}")
    summary = json.loads(done.stdout)
    for key in ("requests", "slo_attainment", "ttft_s", "tpot_s", "peak_replicas"):
        print(f"{key}: {summary[key]}")


def main():
    isolate()
    annotations = {f"headrace.dev/{name}": value for name, value in OBJECTIVE.items()}
    model = download_real(TESTBED / "models")
    service = manifest(uri=model, metadata={"annotations": annotations}, maxReplicas=2)
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch  # so that it begins with nothing learnt
        with up(write(Path(scratch, "m.yaml"), service), "--engine=transformers") as system:
            system.wait_for(ready=1)
            for phase in PHASES:
                run_phase(system, *phase)
            print(headrace("status", f"--url={system.admin_url}").stdout)


if __name__ == "__main__":
    main()
