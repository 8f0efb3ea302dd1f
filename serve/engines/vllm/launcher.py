"""python launcher.py ORDER_FILE: does vLLM's imports, then runs the command line that it is sent.

vLLM's interpreter runs this file, so it uses nothing of Headrace. The order is a JSON list, and
removing it says that the launcher has taken over. If it ends before that, `vllm` is run instead.
"""

import gc
import importlib
import json
import sys
import time
from importlib.metadata import entry_points
from pathlib import Path

# These names are private to vLLM. One that has moved only costs the time that it would have saved.
_MODULES = (
    "vllm.entrypoints.cli.serve",
    "vllm.entrypoints.cli.benchmark.main",
    "vllm.entrypoints.cli.launch",
    "vllm.entrypoints.cli.openai",
    "vllm.entrypoints.cli.run_batch",
    "vllm.v1.engine.async_llm",
    "vllm.v1.engine.core",
)
_POLL_S = 0.05


def main(order_file: Path) -> None:
    (entry,) = entry_points(group="console_scripts", name="vllm")
    gc.disable()  # imports make a million objects that all stay
    command = entry.load()
    for name in _MODULES:
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
    gc.freeze()
    gc.enable()
    while not order_file.exists():
        time.sleep(_POLL_S)
    sys.argv = json.loads(order_file.read_bytes())
    order_file.unlink()
    sys.exit(command())


if __name__ == "__main__":  # the processes that vLLM spawns import this file again
    main(Path(sys.argv[1]))
