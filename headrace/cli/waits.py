"""Tells the user when a transfer is waiting for its store."""

import time
from typing import TYPE_CHECKING

from headrace.cli.terminal import print_warning

if TYPE_CHECKING:
    from serve.weights.retry import OnWait, Wait

_REPEAT_S = 15


def print_waits() -> "OnWait":
    """Returns a callback that prints a wait as it begins, and then now and again."""
    next_print_s = 0.0

    def on_wait(wait: "Wait | None") -> None:
        nonlocal next_print_s
        if wait and time.monotonic() >= next_print_s:
            next_print_s = time.monotonic() + _REPEAT_S
            print_warning(str(wait))

    return on_wait
