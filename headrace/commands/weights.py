"""`headrace pull` and `headrace push`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

if TYPE_CHECKING:
    from serve.weights.source import File

Source = Annotated[str, Argument(help="s3://BUCKET/PATH, hf://OWNER/MODEL, file:// or a path.")]


def pull(uri: Source, folder: Annotated[Path, Argument(metavar="DIR")]) -> None:
    """Download a model's weights into a folder."""
    from headrace.terminal import transfer_bars
    from serve.weights import fetch

    with transfer_bars("pulling") as (progress,):
        files = fetch.pull(uri, folder, progress)
    _report("Pulled", files, uri, str(folder))


def push(source: Source, destination: Annotated[str, Argument(help="s3://BUCKET/PATH")]) -> None:
    """Upload a model's weights to S3."""
    from headrace.terminal import transfer_bars
    from serve.weights.push import push

    with transfer_bars("pulling", "pushing") as (pulling, pushing):
        files = push(source, destination, pulling, pushing)
    _report("Pushed", files, source, destination)


def _report(verb: str, files: "list[File]", source: str, destination: str) -> None:
    from headrace.terminal import out, plain, print_warning
    from manifests.errors import BadInput
    from manifests.quantity import show_bytes
    from serve.weights.selection import require_model
    from serve.weights.source import total_bytes

    out.print(
        plain(f"{verb} {len(files)} files, {show_bytes(total_bytes(files))}, to {destination}")
    )
    try:
        require_model(files, source)
    except BadInput as error:  # adapters and tokenizers are worth copying too
        print_warning(str(error))
