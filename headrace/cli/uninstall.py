"""Defines `headrace uninstall`, which removes Headrace and its services from a cluster."""

import asyncio
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Option, Typer, confirm

from headrace.cli.options import Context, Timeout, examples
from headrace.cli.terminal import out
from headrace_core.errors import BadInput
from headrace_core.kube.objects import Object
from headrace_core.text import strip_controls
from manifests import names

if TYPE_CHECKING:
    from headrace.cli.cluster import InstalledState
    from headrace_core.kube.client import KubeClient

app = Typer()


@app.command(rich_help_panel="Kubernetes", epilog=examples("headrace uninstall --context staging"))
def uninstall(
    yes: Annotated[bool, Option("--yes", "-y", help="Remove services without asking.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be removed.")] = False,
    timeout: Timeout = 300,
    context: Context = None,
) -> None:
    """Remove Headrace from a cluster, with all its services."""
    from headrace.cli.cluster import list_services, read_installed_state
    from headrace_core.kube.client import connect

    async def main() -> None:
        async with connect(context) as api:
            installed = await read_installed_state(api)
            services = await list_services(api, installed)
            _print_plan(api.context, installed, services)
            if dry_run:
                return
            if services and not yes:
                if not sys.stdin.isatty():
                    raise BadInput(
                        f"nothing was removed; add --yes to remove {len(services)} service(s)"
                    )
                confirm("Remove them?", abort=True)
            await _delete_installation(api, installed, timeout)
            out.print("Removed.")

    asyncio.run(main())


def _print_plan(context: str, installed: "InstalledState", services: Sequence[Object]) -> None:
    lines = [
        f"From {context}, this removes:",
        f"the namespace {names.SYSTEM_NAMESPACE}, and Headrace's roles and PriorityClass",
    ]
    if installed.group:
        lines.append(f"the CRD inferenceservices.{installed.group}")
        if installed.serves_llm_kind:
            lines.append("the CRDs of LLMInferenceService and of its config, with every config")
    for service in services:
        metadata = service["metadata"]
        lines.append(f"the service {metadata['namespace']}/{metadata['name']}")
    out.print(strip_controls("\n  ".join(lines)))


async def _delete_installation(
    api: "KubeClient", installed: "InstalledState", timeout_s: float
) -> None:
    """Deletes the services, then Headrace's Deployments, then its cluster-scoped objects."""
    from autoscaler.fleets.kubernetes.resources import CHILD_KINDS
    from headrace.cli.cluster import list_services, wait_until
    from headrace_core.kube.apply import object_path
    from headrace_core.kube.client import DEPLOYMENTS, PODS
    from manifests.render.installation import installation_objects, is_part_of_headrace
    from manifests.render.settings import Settings

    async def delete(paths: list[str], child_lists: Sequence[str] = (), selector: str = "") -> None:
        """Deletes objects, and waits until they and the children that match `selector` are gone."""

        async def all_gone() -> bool:
            for path in child_lists:
                if (await api.list_all(path, labelSelector=selector)).items:
                    return False
            return not any([await api.get(path) for path in paths])

        for path in paths:
            await api.delete(path)
        await wait_until(api, all_gone, timeout_s)

    # Services go before their CRD: without it, the garbage collector may never take their children.
    # They are listed again, since one may have been created while the user was being asked.
    if services := await list_services(api, installed):
        child_lists = [kind.path() for kind in CHILD_KINDS.values()]
        paths = [await object_path(api, service) for service in services]
        await delete(paths, child_lists, selector=names.SERVICE_LABEL)
        await delete([], child_lists, selector=names.PREFETCH_LABEL)
    # Pods go before their namespace, whose deletion would otherwise wait half their grace period.
    deployments = (names.GATEWAY, names.AUTOSCALER, names.JOB_CONTROLLER)
    await delete(
        [DEPLOYMENTS.path(names.SYSTEM_NAMESPACE, name) for name in deployments],
        child_lists=[PODS.path(names.SYSTEM_NAMESPACE)],
        selector=f"{names.PART_OF}=headrace",
    )
    group = installed.group or names.KSERVE_GROUP
    llm_crds = group not in installed.foreign_llm_groups
    objects = installation_objects(Settings(), group, job_controller=True, llm_crds=llm_crds)
    cluster_scoped = [
        await object_path(api, item) for item in objects if "namespace" not in item["metadata"]
    ]
    await delete(
        [path for path in cluster_scoped if is_part_of_headrace(await api.get(path) or {})]
    )
