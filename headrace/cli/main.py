"""Puts the commands together, in the order in which `headrace --help` lists them."""

from typing import Annotated

from typer import Exit, Option, Typer

from headrace.cli import (
    apply,
    autoscaler,
    cache,
    chat,
    check,
    check_listing,
    doctor,
    gateway,
    init,
    install,
    job,
    load,
    logs,
    plan,
    pre_delete,
    pre_stop,
    pull,
    push,
    render,
    report,
    revisions,
    serve,
    simulate,
    status,
    uninstall,
    up,
    usage,
)
from headrace_core.version import VERSION

app = Typer(no_args_is_help=True, pretty_exceptions_enable=False)
for module in (
    *(init, up, check, doctor, status, usage, logs, revisions, chat),
    *(install, uninstall, apply, render),
    *(load, simulate, plan, report),
    *(pull, push),
    *(serve, gateway, autoscaler, check_listing, pre_stop, pre_delete),
):
    app.add_typer(module.app)
app.add_typer(cache.app, name="cache", rich_help_panel="Weights")
app.add_typer(job.app, name="job", rich_help_panel="Training")


def _print_version(requested: bool) -> None:
    if requested:
        print(f"headrace {VERSION}")
        raise Exit


@app.callback()
def root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Serves LLMs from KServe manifests and scales them by request concurrency."""
