"""python launcher.py ORDER_FILE: does vLLM's imports, then runs the command line that it is sent.

vLLM's interpreter runs this file, so it uses nothing of Headrace. The order is a JSON list, and
removing it says that the launcher has taken over. If it ends before that, `vllm` is run instead.
"""

import gc
import importlib
import json
import runpy
import sys
import time
from contextlib import suppress
from importlib.metadata import entry_points
from pathlib import Path

# These names are private to vLLM. One that has moved only costs the time that it would have saved.
_LATER_IMPORTS = ("vllm.v1.engine.async_llm", "vllm.v1.engine.core")
_POLL_S = 0.05


def main(order_file: Path) -> None:
    runpy.run_path(str(Path(__file__).with_name("spare.py")))["offer_spare"]()
    (entry,) = entry_points(group="console_scripts", name="vllm")
    command = entry.load()
    sys.argv = ["vllm", "--version"]  # which imports every command, and builds every parser
    with suppress(SystemExit):
        command()
    for name in _LATER_IMPORTS:
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
    while not order_file.exists():
        time.sleep(_POLL_S)
    sys.argv = json.loads(order_file.read_bytes())
    order_file.unlink()
    sys.exit(command())


# The processes that vLLM spawns import this file again, and so their imports gain as well: at the
# default of 700, collecting among a million objects that all stay takes seconds.
gc.set_threshold(50_000)
if __name__ == "__main__":
    main(Path(sys.argv[1]))
