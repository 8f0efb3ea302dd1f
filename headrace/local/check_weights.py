"""Lists the weights of services without a download, with the credentials that `up` would use."""

import multiprocessing
import os
import signal
import time
from collections.abc import Sequence
from multiprocessing.pool import AsyncResult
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
from serve.weights.fetch import open_source
from serve.weights.for_engine.use import EngineUse
from serve.weights.preview import describe_fetch
from serve.weights.source import StoreUnreachable


class Finding(NamedTuple):
    """What a replica would fetch, or why it would fail."""

    text: str
    is_error: bool = False
    is_unreachable: bool = False  # the error is that the store did not answer
    size_bytes: int = 0


def check_weights(
    services: Sequence[ServiceSpec], documents: Sequence[Document], timeout_s: float = 600
) -> list[Finding]:
    """Returns a finding for each service, in their order, within `timeout_s` for all."""
    folders = [Path(document.file).parent for document, _ in service_documents(documents)]
    resolved = [
        with_secrets(resolve_paths(service, folder), documents)
        for service, folder in zip(services, folders, strict=True)
    ]
    # Each gets a process of its own, since the stores' libraries read the environment only once.
    # Leaving the pool ends them, so they need not act on Ctrl-C.
    with multiprocessing.get_context("spawn").Pool(
        min(len(services), 4), signal.signal, (signal.SIGINT, signal.SIG_IGN), maxtasksperchild=1
    ) as pool:
        deadline_s = time.monotonic() + timeout_s
        results = [pool.apply_async(_check_service, [service]) for service in resolved]
        return [_wait_for(result, deadline_s, timeout_s) for result in results]


def _wait_for(result: "AsyncResult[Finding]", deadline_s: float, timeout_s: float) -> Finding:
    try:
        return result.get(max(0, deadline_s - time.monotonic()))
    except multiprocessing.TimeoutError:
        text = f"the store gave no listing within {timeout_s:g} s"
        return Finding(text, is_error=True, is_unreachable=True)


def _check_service(service: ServiceSpec) -> Finding:
    """Lists one service's weights. It replaces this process's environment with the service's."""
    uri = service.storage_uri
    if not uri or not service.loads_weights:
        return Finding("not listed, since no engine of Headrace's loads them")
    if isinstance(parse_uri(uri), ClaimUri):
        return Finding("not listed, since a claim exists only in a cluster")
    environment = replica_environment(service, os.environ)
    os.environ.clear()
    os.environ.update(environment)
    use = EngineUse.in_environment(
        service.likely_engine, service.engine_args, service.subfolder, service.weights_path
    )
    try:
        text, size_bytes = describe_fetch(open_source(uri), use)
    except HeadraceError as error:
        return Finding(str(error), True, is_unreachable=isinstance(error, StoreUnreachable))
    return Finding(text, size_bytes=size_bytes)
