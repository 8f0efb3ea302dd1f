"""Times the way from no replica to the first token of SmolLM2-135M, whose weights are on disk.

Only the cold start is compared with the peer, which has nothing like a spare process.
"""

import random
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.speed import transformers_serve
from benchmarks.speed.row import Figure, RequestsFailed, interleave
from benchmarks.speed.store import minio_bucket
from tests.testbed import TESTBED, models
from tests.testbed.product import Running, events, manifest, up, write

_MAX_IDLE_CORES = 0.2


def measure(runs: int, scratch: Path) -> Iterator[Figure]:
    transformers_serve.command()  # fails early if the peer is missing
    model = models.download_real(TESTBED / "models")
    with minio_bucket(scratch) as bucket:
        service = manifest(uri=bucket.put_folder("model", model), minReplicas=0)
        file = write(scratch / "service.yaml", service)

        def headrace(*flags: str) -> float:
            with up(file, "--engine=transformers", *flags) as system:
                system.wait_for(desired=0, ready=0, starting=0)
                _wait_until_idle(system)
                time.sleep(random.random())  # a request comes at any point of the autoscaler's tick
                return _first_token_after_s(system, "demo", time.monotonic())

        def peer() -> float:
            began_s = time.monotonic()
            with transformers_serve.serving(model) as server:
                return _first_token_after_s(server, str(model), began_s)

        contenders = {"cold": partial(headrace, "--spares=0"), "peer": peer, "spare": headrace}
        # A first run of each fills the weight cache and the page cache.
        contenders["cold"]()
        peer()
        samples = interleave(runs, contenders)
    yield Figure("cold", "s", samples["cold"], f"a cold {transformers_serve.NAME}", samples["peer"])
    yield Figure("from a spare, which only `headrace up` has", "s", samples["spare"])


def _wait_until_idle(system: Running) -> None:
    """Waits until all of the system's processes, a spare included, have finished starting."""

    def cpu_s() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in system.processes())

    def idle() -> bool:
        before_s = cpu_s()
        time.sleep(1)
        return cpu_s() - before_s < _MAX_IDLE_CORES

    system.wait_until(idle, "its processes to be idle")


def _first_token_after_s(server: Running, model: str, began_s: float) -> float:
    messages = [{"role": "user", "content": "What is a watermill?"}]
    request = {"model": model, "messages": messages, "max_tokens": 8, "stream": True}
    with server.http.stream("POST", "/v1/chat/completions", json=request) as response:
        for event in events(response.raise_for_status()):
            if event != "[DONE]" and event["choices"][0]["delta"].get("content"):
                return time.monotonic() - began_s
    raise RequestsFailed(f"the answer of {model} had no text")
