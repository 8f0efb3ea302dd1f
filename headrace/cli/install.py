"""`headrace install` and `headrace uninstall`."""

import re
import sys
from typing import Annotated, Any

import typer
from typer import Option

from headrace.cli.options import Context, GroupChoice
from headrace_core.errors import BadInput

Timeout = Annotated[float, Option(min=1, help="Seconds to wait.")]
_IMAGES = {"image": "headrace", "cpuImage": "headrace-cpu", "vllmImage": "headrace-vllm"}


def _setting(help: str, metavar: str) -> Any:
    return Option(help=help, metavar=metavar, rich_help_panel="Settings (kept by an upgrade)")


def install(
    dry_run: Annotated[bool, Option("--dry-run", help="Print the objects instead.")] = False,
    wait: Annotated[bool, Option(help="Wait until Headrace is ready.")] = True,
    timeout: Timeout = 300,
    group: Annotated[
        GroupChoice | None, Option(help="Default: KServe's, unless it is taken.")
    ] = None,
    context: Context = None,
    registry: Annotated[str | None, _setting("Holds the three images.", "PREFIX")] = None,
    tag: Annotated[str | None, _setting("Their tag. Default: this version.", "TAG")] = None,
    image: Annotated[str | None, _setting("For gateway and autoscaler.", "IMAGE")] = None,
    cpu_image: Annotated[str | None, _setting("For replicas without GPUs.", "IMAGE")] = None,
    vllm_image: Annotated[str | None, _setting("For replicas with GPUs.", "IMAGE")] = None,
    external_url: Annotated[str | None, _setting("The gateway's, for statuses.", "URL")] = None,
    toleration: Annotated[list[str] | None, _setting("For replicas.", "KEY[=V][:EFFECT]")] = None,
    node_selector: Annotated[list[str] | None, _setting("For replicas.", "KEY=VALUE")] = None,
    service_account: Annotated[str | None, _setting("For replicas.", "NAME")] = None,
    env: Annotated[list[str] | None, _setting("For replicas.", "NAME=VALUE")] = None,
    pull_secret: Annotated[list[str] | None, _setting("For all pods.", "NAME")] = None,
    node_cache: Annotated[str | None, _setting("Keep weights on the nodes.", "PATH")] = None,
    bare_names: Annotated[list[str] | None, _setting("Limit bare names.", "NAMESPACE")] = None,
    cluster_domain: Annotated[str | None, _setting("Default: cluster.local.", "DOMAIN")] = None,
    job_controller: Annotated[
        bool | None, _setting("Steer jobs that nobody waits for.", "")
    ] = None,
) -> None:
    """Install Headrace in a cluster, or upgrade it. An empty value clears a setting."""
    import asyncio
    from importlib.metadata import version

    from headrace import install as cluster
    from headrace.terminal import out, print_warning
    from headrace_core.kube.client import KubeError, connect, has_kubeconfig
    from headrace_core.text import strip_controls
    from manifests.render.installation import installation
    from manifests.render.services import to_yaml
    from manifests.render.settings import check_settings

    given: dict[str, Any] = {
        "image": image,
        "cpuImage": cpu_image,
        "vllmImage": vllm_image,
        "externalUrl": external_url,
        "tolerations": toleration and [_toleration(text) for text in toleration if text],
        "nodeSelector": node_selector and _pairs(node_selector, "--node-selector"),
        "serviceAccount": service_account,
        "env": env and _pairs(env, "--env"),
        "pullSecrets": pull_secret and list(filter(None, pull_secret)),
        "nodeCache": node_cache,
        "bareNameNamespaces": bare_names and list(filter(None, bare_names)),
        "clusterDomain": cluster_domain,
    }
    given = {name: value for name, value in given.items() if value is not None}
    check_settings(given)

    def objects_for(found: cluster.InstalledState) -> list[dict[str, Any]]:
        fields = found.settings.model_dump(by_alias=True)
        for name, repository in _IMAGES.items():
            if registry:
                fields[name] = f"{registry.rstrip('/')}/{repository}:{tag or version('headrace')}"
            elif tag:
                fields[name] = re.sub(r"(:[^/@]*)?(@.*)?$", "", fields[name], count=1) + f":{tag}"
        chosen = found.choose_group(group.value if group else None)
        is_leader = found.job_controller if job_controller is None else job_controller
        return installation(check_settings(fields | given), chosen, is_leader)

    async def show() -> None:
        found = cluster.InstalledState()
        if has_kubeconfig():
            try:
                async with connect(context) as api:
                    found = await cluster.read_installed_state(api)
            except KubeError as error:
                print_warning(f"{error}; assuming a cluster without KServe or Headrace")
        print(to_yaml(objects_for(found)), end="")

    async def apply() -> None:
        async with connect(context) as api:
            objects = objects_for(await cluster.read_installed_state(api))
            out.print(strip_controls(f"Installing Headrace in {api.context}."))
            await cluster.install(api, objects, timeout if wait else None)
            served = (await cluster.read_installed_state(api)).group
        out.print(f"Headrace serves {served}/v1beta1. Next: headrace apply FILE")

    asyncio.run(show() if dry_run else apply())


def uninstall(
    yes: Annotated[bool, Option("--yes", "-y", help="Remove services without asking.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would go.")] = False,
    timeout: Timeout = 300,
    context: Context = None,
) -> None:
    """Remove Headrace from a cluster, with all its services."""
    import asyncio

    from headrace import install as cluster
    from headrace.terminal import out
    from headrace_core.kube.client import connect
    from headrace_core.text import strip_controls

    async def remove() -> None:
        async with connect(context) as api:
            group = (await cluster.read_installed_state(api)).group
            services = await cluster.list_services(api, group)
            doomed = ["the namespace headrace-system, and Headrace's roles and PriorityClass"]
            doomed += [f"the CRD inferenceservices.{group}"] if group else []
            doomed += ["the service {namespace}/{name}".format_map(s["metadata"]) for s in services]
            out.print(strip_controls("\n  ".join([f"From {api.context}, this removes:", *doomed])))
            if dry_run:
                return
            if services and not yes:
                if not sys.stdin.isatty():
                    raise BadInput(
                        f"nothing was removed; add --yes to remove {len(services)} service(s)"
                    )
                typer.confirm("Remove them?", abort=True)
            await cluster.uninstall(api, group, timeout)
            out.print("Removed.")

    asyncio.run(remove())


def _pairs(items: list[str], option: str) -> dict[str, str]:
    if bad := [item for item in items if item and not re.match("[^=]+=", item)]:
        raise BadInput(f"{option} {bad[0]}: write KEY=VALUE")
    return {key: value for key, _, value in (item.partition("=") for item in items if item)}


def _toleration(text: str) -> dict[str, str]:
    """As `kubectl taint` writes one."""
    match = re.fullmatch(
        r"([^=:]+)(?:=([^:]*))?(?::(NoSchedule|PreferNoSchedule|NoExecute))?", text
    )
    if not match:
        raise BadInput(f"--toleration {text}: write KEY[=VALUE][:EFFECT], like gpu=true:NoSchedule")
    key, value, effect = match.groups()
    fields = {
        "key": key,
        "operator": "Equal" if value else "Exists",
        "value": value,
        "effect": effect,
    }
    return {name: field for name, field in fields.items() if field}
