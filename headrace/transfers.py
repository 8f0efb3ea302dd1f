"""Moves weights, with a progress bar and a last word."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headrace_core.errors import BadInput
from headrace_core.units import format_bytes
from serve.weights import fetch
from serve.weights.download import Progress
from serve.weights.selection import require_model
from serve.weights.source import File, total_bytes


def pull(uri: str, folder: str | Path) -> None:
    with _bars("pulling") as (progress,):
        files = fetch.pull(uri, Path(folder), progress)
    _report("Pulled", files, uri, str(Path(folder)))


def push(source: str, destination: str) -> None:
    from serve.weights.push import push

    with _bars("pulling", "pushing") as (pulling, pushing):
        files = push(source, destination, pulling, pushing)
    _report("Pushed", files, source, destination)


@contextmanager
def _bars(*labels: str) -> Iterator[list[Progress]]:
    """A callback for each label. A bar appears when it is first called."""
    if not sys.stderr.isatty():
        yield [lambda done, total: None for _ in labels]
        return
    from rich import progress as rich

    from headrace.terminal import err

    columns = rich.BarColumn(), rich.DownloadColumn(binary_units=True), rich.TransferSpeedColumn()
    label = rich.TextColumn("{task.description}", markup=False)
    left = rich.TimeRemainingColumn()
    with rich.Progress(label, *columns, left, console=err, transient=True) as bars:

        def bar(label: str) -> Progress:
            task = bars.add_task(label, visible=False)
            return lambda done, total: bars.update(task, completed=done, total=total, visible=True)

        yield [bar(label) for label in labels]


def _report(verb: str, files: list[File], source: str, destination: str) -> None:
    from headrace.terminal import print_warning
    from headrace_core.text import strip_controls

    print(
        strip_controls(
            f"{verb} {len(files)} files, {format_bytes(total_bytes(files))}, to {destination}"
        )
    )
    try:
        require_model(files, source)
    except BadInput as error:  # adapters and tokenizers are worth copying too
        print_warning(str(error))
