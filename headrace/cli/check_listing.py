"""Defines the hidden `headrace check-listing`, which the pod of a listing check runs."""

import os
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option, Typer

from headrace.cli.pull import LoadingEngine
from headrace.cli.terminal import print_error
from headrace_core.errors import BadInput

app = Typer()


@app.command(hidden=True)
def check_listing(
    uri: str,
    engine: Annotated[LoadingEngine, Option("--for")],
    link_dir: Annotated[str, Option()],
    cause_file: Annotated[Path, Option()],
    subfolder: str = "",
    engine_flags: Annotated[list[str] | None, Argument()] = None,
) -> None:
    """List a model's files, and exit with EX_DATAERR if they show a mistake.

    Any other failure, such as a refusal by the store, may be this pod's and not a replica's.
    """
    from serve.weights.fetch import open_source
    from serve.weights.for_engine.use import EngineUse
    from serve.weights.preview import describe_fetch
    from serve.weights.source import BadCredentials

    source = open_source(uri)
    use = EngineUse.in_environment(engine.value, engine_flags or (), subfolder, link_dir)
    try:
        print(describe_fetch(source, use)[0])
    except BadCredentials:
        raise
    except BadInput as mistake:
        cause_file.write_text(str(mistake))
        print_error(str(mistake))
        raise Exit(os.EX_DATAERR) from None
