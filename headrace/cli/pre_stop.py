"""Defines the hidden `headrace pre-stop`, the preStop hook of our containers."""

import os
import signal
import time
from typing import Annotated

from typer import Option, Typer

from headrace.cli.connect import is_listening

app = Typer()
_POLL_S = 0.1


@app.command(hidden=True)
def pre_stop(port: int, send_sigterm: Annotated[bool, Option("--signal")] = False) -> None:
    """Wait until the container's server listens, and so handles SIGTERM.

    The kernel drops a signal that process 1 has no handler for. A pod that is deleted as it
    starts would miss its only one, and hold its GPU for the whole grace period.
    """
    while not is_listening(port):
        time.sleep(_POLL_S)
    if send_sigterm:
        os.kill(_server_pid(port), signal.SIGTERM)


def _server_pid(port: int) -> int:
    """Returns the id of the container's `headrace serve`.

    That is 1 unless the pod's containers share their processes, as with a model image. Process 1
    is then the pod's sandbox, whose end would kill them all.
    """
    import psutil

    for process in psutil.process_iter(["cmdline"]):
        if {"serve", f"--port={port}"} <= set(process.info["cmdline"] or ()):
            return process.pid
    return 1
