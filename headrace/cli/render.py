"""Defines `headrace render`, which prints the Kubernetes objects of services."""

import asyncio

from typer import Typer

from headrace.cli.options import Files, examples
from headrace.cli.terminal import print_warning

app = Typer()


@app.command(rich_help_panel="Kubernetes", epilog=examples("headrace render llama.yaml"))
def render(files: Files) -> None:
    """Print the Kubernetes objects that manifests become, with the default settings."""
    from manifests.read import read_all, require_services
    from manifests.render.services import render_services, to_yaml
    from manifests.render.settings import Settings

    documents = read_all(files)
    require_services(documents, files)
    objects, warnings = asyncio.run(render_services(documents, Settings()))
    for warning in warnings:
        print_warning(warning)
    print(to_yaml(objects), end="")
