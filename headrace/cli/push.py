"""Defines `headrace push`, which uploads weights to S3."""

from typing import Annotated

from typer import Argument, Typer

from headrace.cli.options import WeightsUri, examples
from headrace.cli.pull import print_transfer_summary, progress_bars
from headrace.cli.waits import print_waits

app = Typer()


@app.command(
    rich_help_panel="Weights",
    epilog=examples("headrace push hf://HuggingFaceTB/SmolLM2-135M-Instruct s3://models/smollm2"),
)
def push(
    source: WeightsUri, destination: Annotated[str, Argument(help="s3://BUCKET/PATH")]
) -> None:
    """Upload a model's weights to S3."""
    from serve.weights.push import push as push_weights

    with progress_bars("pulling", "pushing") as (on_pull_progress, on_push_progress):
        files = push_weights(source, destination, on_pull_progress, on_push_progress, print_waits())
    print_transfer_summary("Pushed", files, source, destination)
