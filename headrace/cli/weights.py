"""`headrace pull` and `headrace push`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

Source = Annotated[str, Argument(help="s3://BUCKET/PATH, hf://OWNER/MODEL, file:// or a path.")]


def pull(uri: Source, folder: Annotated[Path, Argument(metavar="DIR")]) -> None:
    """Download a model's weights into a folder."""
    from headrace import transfers

    transfers.pull(uri, folder)


def push(source: Source, destination: Annotated[str, Argument(help="s3://BUCKET/PATH")]) -> None:
    """Upload a model's weights to S3."""
    from headrace import transfers

    transfers.push(source, destination)
