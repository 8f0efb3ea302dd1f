"""Ties the processes of `headrace up` to it, on any POSIX system.

They all inherit one pipe as standard input, and only `up` holds its other end. When `up` dies,
however it dies, they read end-of-file and exit.
"""

import asyncio
import os
import sys
import threading

VARIABLE = "HEADRACE_LIFELINE"
NOTICE_VARIABLE = "HEADRACE_NOTICE_FD"  # a byte written here asks `up` for a successor
# -P keeps a `serve.py` or `manifests/` in the working directory from shadowing ours.
COMMAND = (sys.executable, "-P", "-m", "headrace")


def give_notice_on(stop: asyncio.Event) -> None:
    if fd := os.environ.get(NOTICE_VARIABLE):
        asyncio.ensure_future(stop.wait()).add_done_callback(lambda _: os.write(int(fd), b"."))


def hold_lifeline() -> None:
    def watch() -> None:
        while os.read(0, 1):
            pass
        os._exit(1)

    if os.environ.get(VARIABLE):
        threading.Thread(target=watch, name="lifeline", daemon=True).start()
