"""Lets a gateway tell `headrace up` that it is draining, so that `up` starts the next at once.

The gateway imports this file, and so it must load nothing of the supervisor or the autoscaler.
"""

import os

DRAIN_FD_VARIABLE = "HEADRACE_DRAIN_FD"


def notify_draining() -> None:
    """Writes one byte to the socket that `up` passed. Does nothing if `up` is not the parent."""
    if fd := os.environ.get(DRAIN_FD_VARIABLE):
        os.write(int(fd), b".")
