"""Starts `vllm serve`: if it can, through a launcher whose imports run during the pull."""

import asyncio
import json
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path

from serve.cache_folder import cache_folder
from serve.engines.vllm.child import Child

log = logging.getLogger(__name__)
_LAUNCHER = Path(__file__).with_name("launcher.py")
_POLL_S = 0.05
# Where vLLM and its libraries keep what they compile and learn about a model.
_CACHES = {
    "VLLM_CACHE_ROOT": "vllm",
    "TRITON_CACHE_DIR": "triton",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "CUDA_CACHE_PATH": "cuda",
}


class Starter:
    def __init__(self, executable: str, scratch: Path) -> None:
        self._executable, self._order_file = executable, scratch / "order.json"
        self.child: Child | None = None

    async def begin_imports(self) -> None:
        if python := _interpreter(Path(self._executable)):
            # -P, or the modules beside the launcher would shadow vLLM's own.
            command = [python, "-P", str(_LAUNCHER), str(self._order_file)]
            self.child = await Child.start(command, _environment())

    async def serve(self, args: Sequence[str]) -> None:
        command = [self._executable, *args]
        if self.child:
            draft = self._order_file.with_suffix(".new")
            draft.write_text(json.dumps(command))
            draft.replace(self._order_file)
            while not (ending := await self.child.ending()) and self._order_file.exists():
                await asyncio.sleep(_POLL_S)
            if not self._order_file.exists():
                return
            log.warning("vLLM's launcher %s; starting plain `vllm serve`", ending)
            await self.child.stop(grace_s=0)
        self.child = await Child.start(command, _environment())


def _interpreter(script: Path) -> str | None:
    """The Python of an installed command. A wrapper of the user's own must be run itself."""
    with script.open(errors="replace") as file:
        text = file.read(4096)
    # The second form is what installers write when the path is long or has a space.
    found = re.match(r"#!(\S*python[\d.]*)\n", text) or re.match(
        r"""#!/bin/sh\n'''exec' ["']?(/[^"'\n]*python[\d.]*)["']? "\$0" """, text
    )
    installed = re.search(r"^from vllm\.\S+ import main$", text, re.M)
    return found[1] if found and installed else None


def _environment() -> dict[str, str]:
    caches = {name: str(cache_folder() / folder) for name, folder in _CACHES.items()}
    return caches | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"} | dict(os.environ)
