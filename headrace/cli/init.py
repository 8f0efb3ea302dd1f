"""Defines `headrace init`, which writes a first manifest."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from headrace.cli.options import examples
from headrace.cli.terminal import out
from headrace_core.errors import BadField, BadInput
from headrace_core.text import strip_controls

app = Typer()
_SMALL_MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"


@app.command(
    rich_help_panel="Services",
    epilog=examples(
        "headrace init", "headrace init llama.yaml --weights s3://models/llama --gpus 1"
    ),
)
def init(
    file: Annotated[str, Argument(help="A new file, or - to print. Default: NAME.yaml.")] = "",
    weights: Annotated[
        str, Option(help="s3://, hf://, oci://, pvc:// or a folder.")
    ] = _SMALL_MODEL,
    name: Annotated[str, Option(help="The service's name. Default: from the weights.")] = "",
    gpus: Annotated[int, Option(min=0, help="GPUs for each replica.")] = 0,
    min_replicas: Annotated[int, Option(min=0, help="0 scales to zero.")] = 1,
    max_replicas: Annotated[
        int | None, Option(min=1, help="Default: two more than the minimum.")
    ] = None,
    target: Annotated[
        int | None,
        Option(min=1, help="Requests at once for each replica. Default: 16 on GPUs, else 2."),
    ] = None,
) -> None:
    """Write a first manifest."""
    from manifests.kinds.inference_service.scaffold import name_from_uri, scaffold_manifest

    if "://" in file:
        raise BadInput(f"that is no file name; write --weights {shlex.quote(file)}")
    name = name or name_from_uri(weights)
    file = file or f"{name}.yaml"
    max_replicas = max_replicas or min_replicas + 2
    target = target or (16 if gpus else 2)
    try:
        text = scaffold_manifest(name, weights, gpus, min_replicas, max_replicas, target)
    except BadField as error:
        raise BadInput(f"that would not be a valid manifest: {error}") from None
    if file == "-":
        print(text, end="")
        return
    try:
        with Path(file).open("x", encoding="utf-8") as stream:
            stream.write(text)
    except FileExistsError:
        raise BadInput(f"{file} exists already; name another file") from None
    except OSError as error:
        raise BadInput(f"{file} cannot be written: {error.strerror}") from None
    quoted = strip_controls(shlex.quote(file))
    out.print(f"Wrote {quoted}. Next:\n")
    out.print(f"  headrace up {quoted}     # on this machine")
    out.print(f"  headrace apply {quoted}  # on a cluster, after `headrace install`")
