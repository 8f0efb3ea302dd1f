"""What a cluster would make of some manifest files, worked out without one."""

from collections.abc import Sequence

import yaml

from manifests.documents import Document
from manifests.kube.children import (
    Record,
    companions,
    deployment,
    essence,
    pod_template,
    revision_of,
)
from manifests.kube.credentials import resolve_credentials
from manifests.kube.names import Object
from manifests.kube.pod import Context
from manifests.kube.settings import Settings
from manifests.read import find_object, is_service, services_in


async def render_services(documents: Sequence[Document], settings: Settings) -> list[Object]:
    """Secrets and ServiceAccounts are looked for among the same documents."""
    bodies = [document.body for document in documents if is_service(document)]
    objects = []
    for body, service in zip(bodies, services_in(documents, for_cluster=True), strict=True):

        async def lookup(kind: str, name: str, namespace: str = service.namespace) -> Object | None:
            return find_object(documents, kind, namespace, name)

        owner = essence(body)
        context = Context(settings, await resolve_credentials(service, settings, lookup))
        record = Record(owner, pod_template(owner, service, context))
        workload = deployment(owner, revision_of(service, context), record)
        del workload["metadata"]["annotations"]
        workload["spec"] = {"replicas": service.scaling.min_replicas, **workload["spec"]}
        objects += [workload, *companions(owner, settings)]
    return objects


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def to_yaml(objects: Sequence[Object]) -> str:
    return yaml.dump_all(objects, Dumper=_Dumper, sort_keys=False, width=100)
