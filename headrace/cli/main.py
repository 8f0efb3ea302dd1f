"""The `headrace` command. Each command imports what it needs when it runs, to start quickly."""

from collections.abc import Callable
from typing import Annotated

import typer

from headrace.cli import (
    apply,
    check,
    client,
    init,
    install,
    job,
    load,
    servers,
    simulate,
    up,
    weights,
)
from headrace.cli.examples import epilog

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False)
_COMMANDS: dict[str, list[Callable[..., None]]] = {
    "Services": [init.init, up.up, check.check, client.status, client.logs, client.chat],
    "Kubernetes": [install.install, install.uninstall, apply.apply, apply.render],
    "Load testing": [load.load, simulate.simulate, simulate.plan, simulate.report],
    "Weights": [weights.pull, weights.push],
    "Single processes": [servers.serve, servers.gateway, servers.autoscaler],
}
for panel, commands in _COMMANDS.items():
    for command in commands:
        app.command(rich_help_panel=panel, epilog=epilog(command.__name__))(command)
app.command(hidden=True)(servers.pre_stop)

job_app = typer.Typer(no_args_is_help=True, help="Run training jobs.", epilog=epilog("job"))
app.add_typer(job_app, name="job", rich_help_panel="Training")
_JOB_COMMANDS: list[Callable[..., None]] = [job.run, job.status, job.logs, job.wait]
_JOB_COMMANDS += [job.suspend, job.resume, job.delete, job.render, job.controller]
for command in _JOB_COMMANDS:
    job_app.command(epilog=epilog(f"job {command.__name__}"))(command)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"headrace {version('headrace')}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Serves LLMs from KServe manifests and scales them by request concurrency."""
