"""Lists the weights of services for `check --weights`, with the credentials that `up` would use."""

import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from autoscaler.fleets.local.environment import replica_environment, with_secrets
from headrace.local.manifest_watcher import resolve_paths
from headrace_core.errors import HeadraceError
from manifests.parse.documents import Document
from manifests.parse.uri import parse_uri
from manifests.read import service_documents
from manifests.spec import ServiceSpec
from manifests.stores.folders import ClaimUri
from serve.weights.for_engine.use import EngineUse
from serve.weights.preview import describe_fetch
from serve.weights.selection import include_patterns


class Finding(NamedTuple):
    """What a replica would fetch, or why it would fail."""

    text: str
    is_error: bool = False


def check_weights(services: Sequence[ServiceSpec], documents: Sequence[Document]) -> list[Finding]:
    """Returns a finding for each service, in their order."""
    folders = [Path(document.file).parent for document, _ in service_documents(documents)]
    resolved = [
        with_secrets(resolve_paths(service, folder), documents)
        for service, folder in zip(services, folders, strict=True)
    ]
    # Each gets a process of its own, since the stores' libraries read the environment only once.
    with ProcessPoolExecutor(min(len(services), 4), max_tasks_per_child=1) as pool:
        return list(pool.map(_check_service, resolved))


def _check_service(service: ServiceSpec) -> Finding:
    """Lists one service's weights. It replaces this process's environment with the service's."""
    uri = service.storage_uri
    if not uri or service.custom or service.engine == "synthetic":
        return Finding("not listed, since no engine of Headrace's loads them")
    if isinstance(parse_uri(uri), ClaimUri):
        return Finding("not listed, since a claim exists only in a cluster")
    environment = replica_environment(service, os.environ)
    os.environ.clear()
    os.environ.update(environment)
    engine: str = service.engine
    if engine == "auto":
        engine = "vllm" if service.gpus or service.parallelism else "transformers"
    use = EngineUse(
        engine,
        service.engine_args,
        service.subfolder,
        roots=(service.weights_path,),
        variables=tuple(environment.values()),
        include=include_patterns(),
    )
    try:
        return Finding(describe_fetch(uri, use))
    except HeadraceError as error:
        return Finding(str(error), is_error=True)
