"""What `headrace apply` sends for some manifests."""

from collections.abc import Sequence
from urllib.parse import quote

from autoscaler.fleets.kubernetes.resources import RUNTIMES, inference_services
from headrace.install import read_installed_state
from headrace_core.errors import HeadraceError
from headrace_core.kube.client import KubeClient, KubeError
from headrace_core.kube.objects import Object
from manifests.kinds.inference_service.runtime import (
    RUNTIME_ANNOTATION,
    embed_runtime,
    runtime_name,
)
from manifests.kinds.inference_service.validate import validate
from manifests.parse.documents import Document
from manifests.read import find_runtime, is_service, services_in
from manifests.render.children import spec_of

_WRITTEN_BY_PEOPLE = ("name", "namespace", "labels", "annotations")


async def prepare(api: KubeClient, documents: Sequence[Document]) -> tuple[list[Object], list[str]]:
    """The objects in the order to apply them, and the services' warnings."""
    if not (group := (await read_installed_state(api)).group):
        raise HeadraceError(f"Headrace is not in {api.context}; run `headrace install`")
    listing = await api.get(RUNTIMES["ServingRuntime"].root) or {}
    lacking = RUNTIMES.keys() - {resource["kind"] for resource in listing.get("resources", [])}
    others = [d.body for d in documents if not is_service(d) and d.body["kind"] not in lacking]
    objects = [_unexported(body) for body in sorted(others, key=lambda b: b["kind"] != "Namespace")]
    known = list(documents)
    # Services go last, so that what they name is there.
    for document in filter(is_service, documents):
        written = validate(document.body).written()
        item: Object = spec_of(written) | {"apiVersion": inference_services(group).api_version}
        item["metadata"]["labels"] = written["metadata"].get("labels", {})
        runtime = find_runtime(documents, document)
        if runtime and runtime["kind"] in lacking:
            item["metadata"]["annotations"][RUNTIME_ANNOTATION] = embed_runtime(runtime)
        elif not runtime:
            known += await _in_cluster(api, document)
        objects.append(item)
    services = services_in(known, for_cluster=True)
    return objects, [f"{s.name}: {warning}" for s in services for warning in s.warnings]


async def _in_cluster(api: KubeClient, service: Document) -> list[Document]:
    """The runtime that it names, as far as the user may see it."""
    name, namespace = runtime_name(service.body), service.body["metadata"].get("namespace")
    for kind, scope in zip(RUNTIMES.values(), (namespace or api.namespace, None), strict=True):
        try:
            if name and (found := await api.get(kind.path(scope, quote(name, safe="")))):
                found["metadata"]["namespace"] = namespace
                return [Document(found, api.context, {(): 1})]
        except KubeError as error:
            if error.status != 403:
                raise
    return []


def _unexported(body: Object) -> Object:
    """Without what another API server wrote, which this one would refuse."""
    if "uid" not in body["metadata"]:
        return body
    metadata = {k: v for k, v in body["metadata"].items() if k in _WRITTEN_BY_PEOPLE}
    return {name: value for name, value in body.items() if name != "status"} | {
        "metadata": metadata
    }
