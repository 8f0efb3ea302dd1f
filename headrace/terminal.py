"""Output for people. Text from manifests and servers is shown as text, never as markup."""

import logging
import sys

from rich.console import Console

from headrace_core.text import strip_controls

out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def print_error(message: str) -> None:
    err.print(strip_controls(f"error: {message}"), style="red")


def print_warning(message: str) -> None:
    err.print(strip_controls(f"warning: {message}"), style="yellow")


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        record.label = level
        # Looked up each time, because a live display swaps it to keep its place on the screen.
        print(strip_controls(self.format(record)).rstrip(), file=sys.stderr, flush=True)


def start_logging() -> None:
    from headrace_core.logs import JsonHandler, wants_json

    if wants_json():
        logging.basicConfig(format="%(message)s", handlers=[JsonHandler()])
        logging.captureWarnings(True)
    else:
        line = "%(asctime)s %(label)s%(message)s"
        logging.basicConfig(format=line, datefmt="%H:%M:%S", handlers=[_Handler()])
    for package in ("headrace", "headrace_core", "autoscaler", "serve"):
        logging.getLogger(package).setLevel(logging.INFO)
