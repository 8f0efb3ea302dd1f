"""Defines `headrace pull`, which downloads weights. `push` shares its output."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Typer

from headrace.cli.options import WeightsUri, examples
from headrace.cli.terminal import err, print_warning
from headrace_core.errors import BadInput
from headrace_core.text import strip_controls
from headrace_core.units import format_bytes

if TYPE_CHECKING:
    from serve.weights.source import File, Progress

app = Typer()


@app.command(
    rich_help_panel="Weights",
    epilog=examples(
        "headrace pull s3://models/llama ./llama",
        "headrace pull oci://registry.example.com/models/llama:1 ./llama",
    ),
)
def pull(uri: WeightsUri, folder: Annotated[Path, Argument(metavar="DIR")]) -> None:
    """Download a model's weights into a folder."""
    from serve.weights import fetch

    with progress_bars("pulling") as (on_progress,):
        files = fetch.pull(uri, folder, on_progress).files
    print_transfer_summary("Pulled", files, uri, str(folder))


@contextmanager
def progress_bars(*labels: str) -> Iterator[list["Progress"]]:
    """Yields a progress callback for each label. On a terminal, its first call shows a bar."""
    if not sys.stderr.isatty():
        yield [lambda done, total: None for _ in labels]
        return
    from rich import progress

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=err, transient=True) as bars:

        def add_bar(label: str) -> "Progress":
            task = bars.add_task(label, visible=False)
            return lambda done, total: bars.update(task, completed=done, total=total, visible=True)

        yield [add_bar(label) for label in labels]


def print_transfer_summary(verb: str, files: list["File"], source: str, destination: str) -> None:
    """Prints how much was copied, and warns if it is not a model."""
    from serve.weights.selection import require_model
    from serve.weights.source import total_bytes

    size = format_bytes(total_bytes(files))
    print(strip_controls(f"{verb} {len(files)} files, {size}, to {destination}"))
    try:
        require_model(files, source)
    except BadInput as error:  # only a warning, since adapters and tokenizers are worth copying too
        print_warning(str(error))
