"""`headrace apply` and `headrace render`."""

from headrace.cli.options import Context, Files
from headrace_core.errors import BadInput


def apply(files: Files, context: Context = None) -> None:
    """Check manifests and apply them to a cluster, in whichever API group Headrace has there."""
    import asyncio

    from headrace.apply import prepare
    from headrace.terminal import out, print_warning
    from headrace_core.kube.apply import apply_all
    from headrace_core.kube.client import connect
    from headrace_core.kube.objects import dig
    from headrace_core.text import strip_controls
    from manifests.read import read_all, services_in

    documents = read_all(files)
    services_in(documents, for_cluster=True)  # a fault needs no cluster to be found
    for document in documents:
        if not (document.body.get("apiVersion") and dig(document.body, "metadata", "name")):
            raise BadInput(f"{document.locate()}: an object needs apiVersion and metadata.name")

    async def send() -> None:
        async with connect(context) as api:
            objects, warnings = await prepare(api, documents)
            for warning in warnings:
                print_warning(warning)
            for item in objects:
                await apply_all(api, [item])
                out.print(strip_controls(f"{item['kind']} {item['metadata']['name']} applied"))

    asyncio.run(send())


def render(files: Files) -> None:
    """Print the Kubernetes objects that manifests become, with the default settings."""
    import asyncio

    from headrace.terminal import print_warning
    from manifests.read import read_all, require_services
    from manifests.render.services import render_services, to_yaml
    from manifests.render.settings import Settings

    require_services(documents := read_all(files), files)
    objects, warnings = asyncio.run(render_services(documents, Settings()))
    for warning in warnings:
        print_warning(warning)
    print(to_yaml(objects), end="")
