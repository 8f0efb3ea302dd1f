"""What `headrace up` shows: each replica's start, and a request to try once one is ready."""

import json
import shlex
from typing import Any

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from headrace.terminal import err, out, print_warning
from headrace_core.text import strip_controls
from headrace_core.units import format_bytes

Status = dict[str, Any]
_STARTING = {"pending": "starting", "pulling": "pulling weights", "loading": "loading the model"}


class StartupDisplay:
    def __init__(self, url: str, live: Live) -> None:
        self._url, self._live = url, live
        self._spinner = Spinner("dots")
        self._said: set[tuple[str, str]] = set()
        self._phases: dict[str, str] = {}

    def show(self, services: list[Status]) -> None:
        table = Table.grid(padding=(0, 2))
        phases = {}
        for service in services:
            key = f"{service['namespace']}/{service['name']}"
            for note in service["notes"]:
                if self._first_time(key, note):
                    print_warning(f"{service['name']}: {note}")
            for replica in service["replicas"]:
                if replica["phase"] in _STARTING:
                    table.add_row(self._spinner, *_row(replica))
                    phases[replica["id"]] = _phase_line(replica)
            asleep = not service["desired"] and service["reason"].startswith("idle")
            if (service["ready"] or asleep) and self._first_time(key, "ready"):
                self._announce(service, services)
        if not err.is_terminal:  # a log gets lines instead of a bar
            for id, line in phases.items() - self._phases.items():
                err.print(f"{id}: {line}")
        self._phases = phases
        self._live.update(table, refresh=True)

    def _first_time(self, key: str, message: str) -> bool:
        new = (key, message) not in self._said
        self._said.add((key, message))
        return new

    def _announce(self, service: Status, services: list[Status]) -> None:
        model = service["served_name"]
        if next(s for s in services if s["served_name"] == model) is not service:
            model = f"{service['namespace']}/{service['name']}"
        chat = all(
            replica["chat"] for replica in service["replicas"] if replica["phase"] == "ready"
        )
        keyed = service["keys"] is not None
        state = "is ready" if service["ready"] else "is at zero replicas; a request wakes it"
        console = err if err.is_terminal and out.is_terminal else out  # the bars' own console
        console.print(f"\n{service['name']} {state}. Try:\n", style="bold green")
        console.print(strip_controls(curl_command(self._url, model, chat, keyed)) + "\n")


def curl_command(url: str, model: str, chat: bool, keyed: bool = False) -> str:
    question = {"messages": [{"role": "user", "content": "What is a watermill?"}]}
    body = {
        "model": model,
        **(question if chat else {"prompt": "A watermill is"}),
        "max_tokens": 64,
    }
    target = f"{url}/v1/{'chat/' if chat else ''}completions"
    header = "Content-Type: application/json"
    command = shlex.join(["curl", target, "-H", header, "-d", json.dumps(body)])
    return f"  {command}" + ' -H "Authorization: Bearer $OPENAI_API_KEY"' * keyed


def _row(replica: Status) -> list[Text | ProgressBar]:
    cells: list[Text | ProgressBar] = [Text(replica["id"]), Text(_STARTING[replica["phase"]])]
    if total := replica["total_bytes"]:
        done = replica["pulled_bytes"]
        cells += [
            ProgressBar(total, done, width=24),
            Text(f"{format_bytes(done)} / {format_bytes(total)}"),
        ]
    return cells


def _phase_line(replica: Status) -> str:
    line, total = _STARTING[replica["phase"]], replica["total_bytes"]
    if replica["phase"] == "pulling" and total:
        return f"{line}: {10 * (10 * replica['pulled_bytes'] // total)}% of {format_bytes(total)}"
    return line
