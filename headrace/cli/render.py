"""Defines `headrace render`, which prints the Kubernetes objects of services."""

import asyncio

from typer import Typer

from headrace.cli.options import Files, examples
from headrace.cli.terminal import print_warning

app = Typer()


@app.command(rich_help_panel="Kubernetes", epilog=examples("headrace render llama.yaml"))
def render(files: Files) -> None:
    """Print the Kubernetes objects that manifests become, with the default settings."""
    from manifests.read import read_manifests, require_service_specs
    from manifests.render.offline import render_offline
    from manifests.render.settings import Settings
    from manifests.render.yaml_output import to_yaml

    documents = read_manifests(files)
    require_service_specs(documents, files)
    objects, warnings = asyncio.run(render_offline(documents, Settings()))
    for warning in warnings:
        print_warning(warning)
    print(to_yaml(objects), end="")
