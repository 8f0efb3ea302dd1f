"""Times a vLLM replica's start on a CPU, with a pull that lasts as long as vLLM's imports."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from benchmarks.speed.row import Figure, installed, interleave
from benchmarks.speed.store import minio_bucket
from tests.testbed import TESTBED, models, vllm
from tests.testbed.product import HEADRACE, Running, replica
from tests.testbed.proxy import Throttle, proxy_to
from tests.testbed.waiting import free_port

FLAGS = [*vllm.FLAGS, "--max-model-len=2048"]


def measure(runs: int, scratch: Path) -> Iterator[Figure]:
    command = installed("vllm", "vllm", "tests/testbed/install.sh")
    env = vllm.environment()  # both sides share one cache of vLLM's
    model = models.download_real(TESTBED / "models")

    def plain_vllm(folder: Path) -> Running:
        port = free_port()
        args = ["serve", folder, "--host=127.0.0.1", f"--port={port}", *FLAGS]
        return Running([command, *args], port, env)

    def ready_after_s(server: Running, began_s: float) -> float:
        with closing(server):
            server.wait_until(lambda: server.http.get("/v1/models").is_success, "vLLM")
            return time.monotonic() - began_s

    ready_after_s(plain_vllm(model), 0)  # fills that cache and the page cache
    began_s = time.monotonic()
    subprocess.run([command, "--version"], env=os.environ | env, check=True, capture_output=True)
    imports_s = time.monotonic() - began_s
    yield Figure("imports, as `vllm --version` takes", "s", [imports_s])

    with minio_bucket(scratch) as bucket, proxy_to(bucket.server.port) as proxy:
        uri = bucket.put_folder("model", model)
        link = Throttle(sum(file.stat().st_size for file in model.iterdir()) / imports_s)
        proxy.pace = lambda: link
        os.environ["AWS_ENDPOINT_URL"] = f"http://{proxy.address}"
        weights = scratch / "weights"

        def headrace() -> float:
            shutil.rmtree(weights, ignore_errors=True)
            began_s, empty_cache = time.monotonic(), {"XDG_CACHE_HOME": str(weights)}
            with replica(uri, "--engine=vllm", "--", *FLAGS, env=env | empty_cache):
                return time.monotonic() - began_s

        def peer() -> float:
            shutil.rmtree(weights, ignore_errors=True)
            began_s = time.monotonic()
            subprocess.run([*HEADRACE, "pull", uri, weights], check=True, capture_output=True)
            return ready_after_s(plain_vllm(weights), began_s)

        samples = interleave(runs, {"headrace": headrace, "peer": peer})
    peer_name = "a pull and then `vllm serve`"
    yield Figure("start to ready", "s", samples["headrace"], peer_name, samples["peer"])
