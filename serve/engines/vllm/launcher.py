"""Imports vLLM while the weights are being pulled, and then runs `vllm serve` in this process.

Usage: python launcher.py COMMAND_FILE

The replica writes the command line and further variables to that file as JSON, and the launcher
accepts them by deleting the file. If it exits before that, the replica runs plain `vllm serve`.
vLLM's interpreter runs this script, so it imports nothing of Headrace.
"""

import gc
import importlib
import json
import os
import sys
import time
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path

# vLLM imports these only when it serves. They are private to it, but one that has moved costs only
# the time that it would have saved.
_LAZY_IMPORTS = ("vllm.v1.engine.async_llm", "vllm.v1.engine.core")
_POLL_S = 0.05


def main(command_file: Path) -> None:
    (entry_point,) = entry_points(group="console_scripts", name="vllm")
    vllm_main = entry_point.load()
    sys.argv = ["vllm", "--version"]  # which imports every command, and builds every parser
    with suppress(SystemExit):
        vllm_main()
    for name in _LAZY_IMPORTS:
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            # Only the module itself, or a package above it, may be missing.
            if not f"{name}.".startswith(f"{error.name}."):
                raise
    while not command_file.exists():
        time.sleep(_POLL_S)
    sys.argv, variables = json.loads(command_file.read_bytes())
    os.environ.update(variables)
    command_file.unlink()
    sys.exit(vllm_main())


# At the default threshold of 700, the collector spends seconds on the million objects that vLLM's
# imports create and keep. This is outside `main` so that it also holds in the processes that vLLM
# spawns, which import this file again.
gc.set_threshold(50_000)
if __name__ == "__main__":
    main(Path(sys.argv[1]))
