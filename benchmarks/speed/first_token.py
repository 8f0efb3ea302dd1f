"""From no replica to the first token of SmolLM2-135M, its weights already on the machine."""

import random
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed import transformers_serve
from benchmarks.speed.row import Figure, Target, in_turns
from benchmarks.speed.store import minio_bucket
from tests.testbed import TESTBED, models
from tests.testbed.product import Running, events, manifest, up, write

_IDLE_SHARE = 0.2  # of a core


def measure(runs: int, scratch: Path) -> Iterator[Figure]:
    transformers_serve.command()
    model = models.download_real(TESTBED / "models")
    with minio_bucket(scratch) as bucket:
        service = manifest(uri=bucket.put_folder("model", model), minReplicas=0)
        file = write(scratch / "service.yaml", service)

        def ours(*flags: str) -> float:
            with up(file, "--engine=transformers", *flags) as system:
                system.wait_for(desired=0, ready=0, starting=0)
                _wait_until_idle(system)
                time.sleep(random.random())  # a request comes at any point of the autoscaler's tick
                return _first_token_after_s(system, "demo", time.monotonic())

        def peer() -> float:
            began_s = time.monotonic()
            with transformers_serve.serving(model) as server:
                return _first_token_after_s(server, str(model), began_s)

        contenders = {
            "warm": ours,
            "cold": lambda: ours("--spares=0"),
            "peer": peer,
        }
        contenders["cold"](), peer()  # these fill the weight cache and the page cache
        samples = in_turns(runs, contenders)
    cold_peer = f"a cold {transformers_serve.NAME}", samples["peer"]
    yield Figure("from a spare", "s", samples["warm"], *cold_peer, Target("at most", 0.25))
    yield Figure("cold", "s", samples["cold"], *cold_peer)


def _wait_until_idle(system: Running) -> None:
    def cpu_s() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in system.processes())

    def idle() -> bool:
        before_s = cpu_s()
        time.sleep(1)
        return cpu_s() - before_s < _IDLE_SHARE

    system.wait_until(idle)


def _first_token_after_s(server: Running, model: str, began_s: float) -> float:
    messages = [{"role": "user", "content": "What is a watermill?"}]
    request = {"model": model, "messages": messages, "max_tokens": 8, "stream": True}
    with server.http.stream("POST", "/v1/chat/completions", json=request) as response:
        next(
            e
            for e in events(response.raise_for_status())
            if e["choices"][0]["delta"].get("content")
        )
        return time.monotonic() - began_s
