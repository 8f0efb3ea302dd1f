"""`headrace apply` and `headrace render`."""

from headrace.commands.options import Context, Files
from manifests.errors import BadInput, HeadraceError


def apply(files: Files, context: Context = None) -> None:
    """Check manifests and apply them to a cluster, in whichever API group Headrace has there."""
    import asyncio

    from autoscaler.kube import install as cluster
    from autoscaler.kube.api import connect, services_kind
    from headrace.terminal import out, plain, print_warning
    from manifests.kube.children import essence
    from manifests.kube.names import dig
    from manifests.read import is_service, read_all, services_in
    from manifests.validate import validate

    documents = read_all(files)
    for service in services_in(documents, for_cluster=True):
        for warning in service.warnings:
            print_warning(f"{service.name}: {warning}")
    for document in documents:
        if not (document.body.get("apiVersion") and dig(document.body, "metadata", "name")):
            raise BadInput(f"{document.locate()}: an object needs apiVersion and metadata.name")

    async def send() -> None:
        async with connect(context) as api:
            if not (group := (await cluster.inspect(api)).group):
                raise HeadraceError(f"Headrace is not in {api.context}; run `headrace install`")
            # Services go last, so that the Secrets they name are there.
            for document in sorted(
                documents, key=lambda d: (d.body["kind"] != "Namespace", is_service(d))
            ):
                item = document.body
                if is_service(document):
                    written = validate(item).written()
                    item = essence(written) | {"apiVersion": services_kind(group).api_version}
                    item["metadata"]["labels"] = written["metadata"].get("labels", {})
                await cluster.apply_all(api, [item])
                out.print(plain(f"{item['kind']} {item['metadata']['name']} applied"))

    asyncio.run(send())


def render(files: Files) -> None:
    """Print the Kubernetes objects that manifests become, with the default settings."""
    import asyncio

    from manifests.kube.render import render_services, to_yaml
    from manifests.kube.settings import Settings
    from manifests.read import read_all, read_services

    read_services(files)
    print(to_yaml(asyncio.run(render_services(read_all(files), Settings()))), end="")
