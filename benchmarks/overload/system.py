"""Runs `headrace up` with one keyed service, one open one, and many that never get a replica."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tests.testbed.jobs import gpus
from tests.testbed.product import QUICK, Up, manifest, up, write

MEMORY_LIMIT_MIB = 512
KEY = "overload-key"
COLD_SERVICES = 30


@contextmanager
def running_system(folder: Path) -> Iterator[Up]:
    """Yields the system once `keyed` and `open` are ready. They hold both GPUs of its pool."""
    (folder / "keys").write_text(KEY)
    services = [_service("keyed", 1, {"headrace.dev/api-keys-file": "keys"}), _service("open", 1)]
    services += [_service(f"cold-{number}", 0) for number in range(COLD_SERVICES)]
    file = write(folder / "services.yaml", *services)
    options = ["--engine=synthetic", "--gpus=2", f"--gateway-memory={MEMORY_LIMIT_MIB}Mi"]
    with up(file, *options, env={"XDG_CACHE_HOME": str(folder / "cache")}) as system:
        for name in ("keyed", "open"):
            system.wait_for(name, ready=1)
        yield system
        system.forget_output()


def _service(name: str, min_replicas: int, annotations: dict[str, str] | None = None) -> Any:
    model = {"resources": gpus(1), "args": [QUICK]}
    metadata = {"annotations": annotations or {}}
    return manifest(name, model=model, metadata=metadata, minReplicas=min_replicas, maxReplicas=1)
