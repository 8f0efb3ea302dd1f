"""Defines `headrace apply`, which validates manifests and applies them to a cluster."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING
from urllib.parse import quote

from typer import Typer

from headrace.cli.options import Context, Files, examples
from headrace.cli.terminal import out, print_warning
from headrace_core.errors import BadField, BadInput, HeadraceError
from headrace_core.kube.objects import Object, dig
from headrace_core.text import strip_controls

if TYPE_CHECKING:
    from headrace_core.kube.client import KubeClient
    from manifests.parse.documents import Document
    from manifests.spec import ServiceSpec

app = Typer()
_USER_METADATA = ("name", "namespace", "labels", "annotations")


@app.command(rich_help_panel="Kubernetes", epilog=examples("headrace apply llama.yaml"))
def apply(files: Files, context: Context = None) -> None:
    """Check manifests and apply them to a cluster, in whichever API group Headrace has there."""
    from headrace_core.kube.apply import apply_all
    from headrace_core.kube.client import connect
    from manifests.kinds.inference_service.server_inputs import UnknownSetting
    from manifests.read import read_manifests, service_specs_in

    documents = read_manifests(files)
    # A bad manifest is reported without a cluster, unless that may have the value that it lacks.
    with suppress(UnknownSetting):
        service_specs_in(documents, for_cluster=True)
    for document in documents:
        require_identity(document)

    async def main() -> None:
        async with connect(context) as api:
            objects, warnings = await _prepare(api, documents)
            for warning in warnings:
                print_warning(warning)
            for item in objects:
                await apply_all(api, [item])
                out.print(strip_controls(f"{item['kind']} {item['metadata']['name']} applied"))

    asyncio.run(main())


def require_identity(document: "Document") -> None:
    """Raises `BadInput` unless the object has the fields that its API path is made from."""
    if not (document.body.get("apiVersion") and dig(document.body, "metadata", "name")):
        raise BadInput(f"{document.locate()}: an object needs apiVersion and metadata.name")


async def _prepare(
    api: "KubeClient", documents: Sequence["Document"]
) -> tuple[list[Object], list[str]]:
    """Returns the objects in the order to apply them, and the services' warnings.

    Namespaces go first and services last, so that what an object refers to exists. A runtime
    whose CRD the cluster lacks is not applied, but embedded in the services that use it.
    """
    from autoscaler.fleets.kubernetes.resources import RUNTIMES, inference_services
    from headrace.cli.cluster import read_installed_state
    from manifests.kinds.inference_service.runtime import RUNTIME_ANNOTATION, embed_runtime
    from manifests.kinds.inference_service.schema import validate_inference_service
    from manifests.name_clashes import name_clash_warnings
    from manifests.read import find_runtime, is_inference_service, service_specs_in
    from manifests.render.children import spec_of

    group = (await read_installed_state(api)).group
    if not group:
        raise HeadraceError(f"Headrace is not in {api.context}; run `headrace install`")
    discovery = await api.get(RUNTIMES["ServingRuntime"].root) or {}
    missing_kinds = RUNTIMES.keys() - {item["kind"] for item in discovery.get("resources", [])}
    objects = [
        _without_server_fields(document.body)
        for document in documents
        if not is_inference_service(document) and document.body["kind"] not in missing_kinds
    ]
    objects.sort(key=lambda item: item["kind"] != "Namespace")

    from_cluster = []
    for document in filter(is_inference_service, documents):
        try:
            manifest = validate_inference_service(document.body).to_object()
        except BadField as error:
            raise BadInput(f"{document.locate(error.path)}: {error}") from None
        service: Object = spec_of(manifest) | {"apiVersion": inference_services(group).api_version}
        service["metadata"]["labels"] = manifest["metadata"].get("labels", {})
        runtime = find_runtime(documents, document)
        if not runtime:
            if cluster_runtime := await _read_cluster_runtime(api, document):
                from_cluster.append(cluster_runtime)
        elif runtime["kind"] in missing_kinds:
            service["metadata"]["annotations"][RUNTIME_ANNOTATION] = embed_runtime(runtime)
        objects.append(service)
        from_cluster += await _read_cluster_sources(api, document, [*documents, *from_cluster])
    specs = service_specs_in([*documents, *from_cluster], for_cluster=True)
    # A manifest without a namespace reads as `default`, and goes to the kubeconfig's.
    applied = {(ns, each.name) for each in specs for ns in (each.namespace, api.namespace)}
    running = [
        s for s in await _running_services(api, group) if (s.namespace, s.name) not in applied
    ]
    warnings = []
    for spec in specs:
        clashes = name_clash_warnings([*running, spec])[spec.key]
        warnings += [f"{spec.name}: {warning}" for warning in (*spec.warnings, *clashes)]
    return objects, warnings


async def _running_services(api: "KubeClient", group: str) -> list["ServiceSpec"]:
    """Returns the cluster's services, as far as the user may list them and they can be read."""
    from autoscaler.fleets.kubernetes.resources import inference_services
    from headrace_core.kube.client import ignore_status
    from manifests.kinds.inference_service.interpret import parse_inference_service
    from manifests.render.children import spec_of

    services = []
    with ignore_status(403):
        for manifest in (await api.list_all(inference_services(group).path())).items:
            with suppress(BadInput):
                services.append(parse_inference_service(spec_of(manifest)))
    return services


async def _read_cluster_runtime(api: "KubeClient", service: "Document") -> "Document | None":
    """Returns the runtime that a service names, if the cluster has it and the user may read it."""
    from autoscaler.fleets.kubernetes.resources import RUNTIMES
    from headrace_core.kube.client import ignore_status
    from manifests.kinds.inference_service.runtime import runtime_name
    from manifests.parse.documents import Document

    name = runtime_name(service.body)
    if not name:
        return None
    namespace = service.body["metadata"].get("namespace")
    scopes = {"ServingRuntime": namespace or api.namespace, "ClusterServingRuntime": None}
    for kind, scope in scopes.items():
        with ignore_status(403):
            if runtime := await api.get(RUNTIMES[kind].path(scope, quote(name, safe=""))):
                runtime["metadata"]["namespace"] = namespace
                return Document(runtime, api.context, {(): 1})
    return None


async def _read_cluster_sources(
    api: "KubeClient", service: "Document", known: Sequence["Document"]
) -> list["Document"]:
    """Returns the Secrets and ConfigMaps that a service's settings need, and the files lack.

    It leaves out those that the user may not read.
    """
    from headrace_core.kube.client import CONFIG_MAPS, SECRETS, ignore_status
    from manifests.kinds.inference_service.interpret import parse_inference_service
    from manifests.parse.documents import Document, find_object
    from manifests.read import find_runtime

    namespace = service.body["metadata"].get("namespace")
    missing: set[tuple[str, str]] = set()

    def note_missing(kind: str, name: str) -> Object | None:
        found = find_object(known, kind, namespace or "default", name)
        if not found:
            missing.add((kind, name))
        return found

    with suppress(BadInput):  # it is reported with its line once the objects have been read
        parse_inference_service(service.body, find_runtime(known, service), lookup=note_missing)
    sources = []
    for kind, name in sorted(missing):
        resource = SECRETS if kind == "Secret" else CONFIG_MAPS
        with ignore_status(403):
            if found := await api.get(
                resource.path(namespace or api.namespace, quote(name, safe=""))
            ):
                identity = {"kind": kind, "metadata": {"name": name, "namespace": namespace}}
                sources.append(Document(found | identity, api.context, {(): 1}))
    return sources


def _without_server_fields(body: Object) -> Object:
    """Removes the fields that another API server wrote, which this one would refuse."""
    if "uid" not in body["metadata"]:
        return body
    cleaned = {name: value for name, value in body.items() if name != "status"}
    cleaned["metadata"] = {
        name: value for name, value in body["metadata"].items() if name in _USER_METADATA
    }
    return cleaned
