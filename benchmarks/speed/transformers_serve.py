"""Runs `transformers serve`, the peer of the transformers engine."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from benchmarks.speed.row import installed
from tests.testbed.product import Running
from tests.testbed.waiting import free_port

NAME = "transformers serve"


def command() -> Path:
    return installed("transformers", "transformers")


@contextmanager
def serving(model: Path, *flags: str, env: dict[str, str] | None = None) -> Iterator[Running]:
    port = free_port()
    # float32 is what Headrace takes on a CPU, and is quicker there than the checkpoint's bfloat16.
    args = ["serve", model, "--host=127.0.0.1", f"--port={port}", "--device=cpu", "--dtype=float32"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    with closing(Running([command(), *args, *flags], port, offline | (env or {}))) as server:
        server.wait_until(lambda: server.http.get("/health").is_success, NAME)
        yield server
