"""What a cluster would make of some manifest files, worked out without one."""

from collections.abc import Sequence

import yaml

from headrace_core.kube.objects import Object
from manifests.parse.documents import Document, find_object
from manifests.read import is_service, nodes_in, services_in
from manifests.render import children
from manifests.render.credentials import resolve_credentials
from manifests.render.pod import PodContext
from manifests.render.settings import Settings
from manifests.spec import ServiceSpec


async def render_services(
    documents: Sequence[Document], settings: Settings
) -> tuple[list[Object], list[str]]:
    """The objects and the warnings. Secrets, ServiceAccounts and Nodes are among the documents."""
    bodies = [document.body for document in documents if is_service(document)]
    objects, warnings = [], []
    for body, service in zip(bodies, services_in(documents, for_cluster=True), strict=True):

        async def lookup(kind: str, name: str, namespace: str = service.namespace) -> Object | None:
            return find_object(documents, kind, namespace, name)

        owner = children.spec_of(body)
        credentials = await resolve_credentials(service, settings, lookup)
        context = PodContext(settings, credentials, nodes=nodes_in(documents))
        template = children.pod_template(owner, service, context)
        objects += _revision(owner, service, children.revision_of(service, context), template)
        objects += children.shared_children(owner, settings)
        own = (*service.warnings, *children.fabric_warnings(service, template))
        warnings += [f"{service.name}: {warning}" for warning in own]
    return objects, warnings


def _revision(owner: Object, service: ServiceSpec, revision: str, template: Object) -> list[Object]:
    record, count = (
        children.RevisionRecord.new(owner, service, template),
        service.scaling.min_replicas,
    )
    holder = children.revision_object(owner, revision, record)
    del holder["metadata"]["annotations"]
    if service.pods == 1:
        return [holder | {"spec": {"replicas": count, **holder["spec"]}}]
    names = (children.gang_name(service.name, revision, n) for n in range(max(count, 1)))
    gangs = [children.stateful_set(owner, revision, record, name) for name in names]
    if not count:
        gangs[0]["spec"]["replicas"] = 0
    return [holder, *gangs]


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(objects: Sequence[Object]) -> str:
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=100)
