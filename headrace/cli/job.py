"""`headrace job`."""

from typing import Annotated

from typer import Argument, Option

from headrace.cli.options import Context, Files, Json
from headrace_core.errors import BadInput

Name = Annotated[str, Argument(metavar="JOB", help="NAME or NAMESPACE/NAME.")]
Namespace = Annotated[
    str | None, Option("--namespace", "-n", help="Default: that of the kubeconfig's context.")
]


def run(
    files: Files,
    local: Annotated[bool, Option("--local", help="As processes on this machine.")] = False,
    detach: Annotated[bool, Option("--detach", "-d", help="Do not wait for it.")] = False,
    namespace: Namespace = None,
    context: Context = None,
) -> None:
    """Run a PyTorchJob, an MPIJob or a TrainJob, show its output, and exit with its code."""
    from headrace import jobs
    from headrace.training.job import RunTarget
    from headrace.training.read import one_job
    from manifests.read import read_all

    if local and (detach or context):
        raise BadInput("--detach and --context are for a cluster; leave them out with --local")
    documents = read_all(files)
    if local:
        jobs.exit_with(jobs.run_here(documents))
    one_job(documents, RunTarget())  # a fault needs no cluster to be found
    if ended := jobs.on_cluster(context, jobs.submit_files, documents, namespace, detach):
        jobs.exit_with(ended)


def wait(job: Name, namespace: Namespace = None, context: Context = None) -> None:
    """Wait for a job, and exit with its code."""
    from headrace import jobs

    jobs.exit_with(jobs.on_cluster(context, jobs.wait, job, namespace))


def status(
    job: Annotated[str, Argument(help="NAME or NAMESPACE/NAME. Default: all of a namespace.")] = "",
    namespace: Namespace = None,
    context: Context = None,
    as_json: Json = False,
) -> None:
    """Show how jobs stand."""
    import json
    from dataclasses import asdict

    from headrace import jobs

    found = jobs.on_cluster(context, jobs.statuses, job, namespace)
    if as_json:
        print(json.dumps([asdict(one) for one in found], indent=2))
    else:
        jobs.show_statuses(found, with_lines=bool(job))


def logs(
    job: Name,
    follow: Annotated[
        bool, Option("--follow", "-f", help="To its end; exit with its code.")
    ] = False,
    namespace: Namespace = None,
    context: Context = None,
) -> None:
    """Show what a job's ranks have written."""
    from headrace import jobs

    if ended := jobs.on_cluster(context, jobs.show_logs, job, namespace, follow):
        jobs.exit_with(ended)


def suspend(job: Name, namespace: Namespace = None, context: Context = None) -> None:
    """Stop a job's ranks until it is resumed, at no cost to its retries."""
    from headrace import jobs

    jobs.on_cluster(context, jobs.hold, job, namespace, True)


def resume(job: Name, namespace: Namespace = None, context: Context = None) -> None:
    """Let a suspended job start again."""
    from headrace import jobs

    jobs.on_cluster(context, jobs.hold, job, namespace, False)


def delete(job: Name, namespace: Namespace = None, context: Context = None) -> None:
    """Remove a job, with its pods and their logs."""
    from headrace import jobs

    jobs.on_cluster(context, jobs.delete, job, namespace)


def render(
    files: Files, namespace: Annotated[str, Option("--namespace", "-n")] = "default"
) -> None:
    """Print the Kubernetes objects that a job becomes. Nodes among the files give the fabric."""
    from headrace.terminal import print_warning
    from headrace.training.job import RunTarget
    from headrace.training.read import one_job
    from headrace.training.render import render_job
    from manifests.read import nodes_in, read_all
    from manifests.render.services import to_yaml

    documents = read_all(files)
    job = one_job(documents, RunTarget(namespace))
    objects, warnings = render_job(job, nodes_in(documents))
    for warning in warnings:
        print_warning(f"{job.name}: {warning}")
    print(to_yaml(objects), end="")


def controller(context: Context = None) -> None:
    """Run the job controller, which `install --job-controller` puts in a cluster."""
    import asyncio

    from headrace.cli.servers import run_until_stopped
    from headrace.training.kubernetes.controller import JobController
    from headrace_core.kube.client import connect

    async def main(stop: asyncio.Event) -> None:
        async with connect(context) as api, asyncio.TaskGroup() as tasks:
            steering = tasks.create_task(JobController(api).run())
            await stop.wait()
            steering.cancel()

    run_until_stopped(main)
