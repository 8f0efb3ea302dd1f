"""Defines `headrace uninstall`, which removes Headrace and its services from a cluster."""

import asyncio
import sys
from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING, Annotated

from typer import Option, Typer, confirm

from headrace.cli.options import Context, Timeout, examples
from headrace.cli.terminal import out
from headrace_core.errors import BadInput
from headrace_core.text import strip_controls
from manifests import names

if TYPE_CHECKING:
    from headrace.cli.cluster import InstalledState
    from headrace.cli.workloads import Workloads
    from headrace_core.kube.client import KubeClient

app = Typer()
# The namespace holds the token that running replicas expect of a gateway.
_KEPT_FOR_SERVICES: tuple[str, ...] = ("CustomResourceDefinition", "Namespace", "ConfigMap")


@app.command(
    rich_help_panel="Kubernetes",
    epilog=examples(
        "headrace uninstall --context staging", "headrace uninstall --keep-services --keep-jobs"
    ),
)
def uninstall(
    yes: Annotated[
        bool, Option("--yes", "-y", help="Stop services and jobs without asking.")
    ] = False,
    keep_services: Annotated[
        bool, Option("--keep-services", help="Leave them and their pods for the next install.")
    ] = False,
    keep_jobs: Annotated[bool, Option("--keep-jobs", help="Let training jobs run on.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be removed.")] = False,
    timeout: Timeout = 300,
    context: Context = None,
) -> None:
    """Remove Headrace from a cluster, with all its services, and suspend its training jobs."""
    from headrace.cli.cluster import read_whole_state
    from headrace.cli.workloads import read_workloads, suspend_jobs
    from headrace_core.kube.client import connect

    async def main() -> None:
        async with connect(context) as api:
            installed = await read_whole_state(api)
            workloads = await read_workloads(api, installed)
            if installed.helm_release and not dry_run:
                raise BadInput(
                    f"Helm manages Headrace here: helm uninstall {installed.helm_release}; "
                    "after that, this command removes what is left"
                )
            plan = _plan(api.context, installed, workloads, keep_services, keep_jobs)
            out.print(strip_controls(plan))
            if dry_run:
                return
            services = 0 if keep_services else len(workloads.services)
            jobs = 0 if keep_jobs else len(workloads.jobs)
            if (services or jobs) and not yes:
                if not sys.stdin.isatty():
                    raise BadInput(
                        f"nothing was removed; add --yes to remove {services} service(s) "
                        f"and suspend {jobs} job(s)"
                    )
                confirm("Go on?", abort=True)
            if not keep_jobs:
                await suspend_jobs(api)
            kept_kinds = _KEPT_FOR_SERVICES if keep_services else ()
            kept_kinds += ("PriorityClass",) if keep_jobs and workloads.jobs else ()
            await _delete_installation(api, installed, timeout, kept_kinds)
            out.print("Removed.")

    asyncio.run(main())


def _plan(
    context: str,
    installed: "InstalledState",
    workloads: "Workloads",
    keep_services: bool,
    keep_jobs: bool,
) -> str:
    """Says what goes and what stays, and names every service and unfinished job."""
    removed = ["Headrace's gateways, autoscalers and roles"]
    kept = []
    stored = [f"the namespace {names.SYSTEM_NAMESPACE}, with the settings and the record of usage"]
    if installed.group:
        stored.append(f"the CRD inferenceservices.{installed.group}")
        if installed.serves_llm_kind:
            stored.append("the CRDs of LLMInferenceService and of its config, with every config")
    if keep_services:
        idle = ": its pods stay, and get no request until the next install"
        kept += [*stored, *(line + idle for line in workloads.service_lines())]
    else:
        removed += [*stored, *workloads.service_lines()]
    if keep_jobs:
        unwatched = ": it holds its GPUs, and only `headrace job wait` restarts or cleans it up"
        kept += [line + unwatched for line in workloads.job_lines()]
    suspended = [] if keep_jobs else workloads.job_lines()
    sections = {
        f"From {context}, this removes:": removed,
        "It suspends, until `headrace job resume` after the next install:": suspended,
        "It keeps:": kept,
    }
    return "\n".join("\n  ".join([heading, *lines]) for heading, lines in sections.items() if lines)


async def _delete_installation(
    api: "KubeClient", installed: "InstalledState", timeout_s: float, kept_kinds: Sequence[str] = ()
) -> None:
    """Deletes the services, then Headrace's Deployments, then its objects of other kinds."""
    from autoscaler.fleets.kubernetes.resources import CHILD_KINDS
    from headrace.cli.cluster import list_services, wait_until
    from headrace_core.kube.apply import object_path
    from headrace_core.kube.client import DEPLOYMENTS, PODS
    from manifests.render.installation import installation_objects, is_part_of_headrace
    from manifests.render.settings import Settings

    async def delete(
        paths: list[str], child_lists: Sequence[str] = (), selectors: Sequence[str] = ()
    ) -> None:
        """Deletes objects, and waits until they and the children that match a selector are gone."""

        async def all_gone() -> bool:
            for path, selector in product(child_lists, selectors):
                if (await api.list_all(path, labelSelector=selector)).items:
                    return False
            return not any([await api.get(path) for path in paths])

        for path in paths:
            await api.delete(path)
        await wait_until(api, all_gone, timeout_s)

    # Services go before their CRD: without it, the garbage collector may never take their children.
    # They are listed again, since one may have been created while the user was being asked.
    keeps_services = "CustomResourceDefinition" in kept_kinds
    if not keeps_services and (services := await list_services(api, installed)):
        child_lists = [kind.path() for kind in CHILD_KINDS.values()]
        paths = [await object_path(api, service) for service in services]
        await delete(paths, child_lists, names.OWNER_LABELS)
    # Pods go before their namespace, whose deletion would otherwise wait half their grace period.
    deployments = (names.GATEWAY, names.AUTOSCALER, names.JOB_CONTROLLER)
    await delete(
        [DEPLOYMENTS.path(names.SYSTEM_NAMESPACE, name) for name in deployments],
        child_lists=[PODS.path(names.SYSTEM_NAMESPACE)],
        selectors=[f"{names.PART_OF}=headrace"],
    )
    group = installed.group or names.KSERVE_GROUP
    llm_crds = group not in installed.foreign_llm_groups
    objects = installation_objects(Settings(), group, job_controller=True, llm_crds=llm_crds)
    paths = []
    for item in objects:
        if item["kind"] not in kept_kinds:
            path = await object_path(api, item)
            # Helm creates the namespace without our label.
            if item["kind"] == "Namespace" or is_part_of_headrace(await api.get(path) or {}):
                paths.append(path)
    await delete(paths)
