"""Renders without a cluster what the autoscaler would create for some manifest files."""

from collections.abc import Sequence

from headrace_core.kube.objects import Object
from manifests.parse.documents import Document, find_object
from manifests.read import is_inference_service, nodes_in, service_specs_in
from manifests.render import children
from manifests.render.credentials import Lookup, resolve_credentials
from manifests.render.pod import PodContext
from manifests.render.settings import Settings
from manifests.spec import ServiceSpec


async def render_offline(
    documents: Sequence[Document], settings: Settings
) -> tuple[list[Object], list[str]]:
    """Returns the children of every service among the documents, and the warnings.

    Secrets, ServiceAccounts and Nodes are looked for among the documents too.
    """
    bodies = [document.body for document in documents if is_inference_service(document)]
    objects, warnings = [], []
    for body, service in zip(bodies, service_specs_in(documents, for_cluster=True), strict=True):
        owner = children.spec_of(body)
        lookup = _lookup_in(documents, service.namespace)
        credentials = await resolve_credentials(service, settings, lookup)
        context = PodContext(settings, credentials, nodes=nodes_in(documents))
        template = children.pod_template(owner, service, context)
        revision = children.revision_of(service, context)
        objects += _revision_objects(owner, service, revision, template)
        objects += children.shared_children(owner, settings)
        objects += filter(None, [children.http_route(owner, service)])
        for warning in (*service.warnings, *children.fabric_warnings(service, template)):
            warnings.append(f"{service.name}: {warning}")
    return objects, warnings


def _lookup_in(documents: Sequence[Document], namespace: str) -> Lookup:
    async def lookup(kind: str, name: str) -> Object | None:
        return find_object(documents, kind, namespace, name)

    return lookup


def _revision_objects(
    owner: Object, service: ServiceSpec, revision: str, template: Object
) -> list[Object]:
    """Returns a revision at `minReplicas`: a Deployment, or a headless Service and its gangs."""
    record = children.RevisionRecord.new(owner, service, template)
    replicas = service.scaling.min_replicas
    revision_object = children.revision_object(owner, revision, record)
    del revision_object["metadata"]["annotations"]  # the record, which only the autoscaler reads
    if service.pods == 1:
        return [revision_object | {"spec": {"replicas": replicas, **revision_object["spec"]}}]
    # With no replicas there would be no gang to show, so one is rendered without pods.
    names = [children.gang_name(service.name, revision, index) for index in range(max(replicas, 1))]
    gangs = [children.stateful_set(owner, revision, record, name) for name in names]
    if replicas == 0:
        gangs[0]["spec"]["replicas"] = 0
    return [revision_object, *gangs]
