"""From files to services."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from headrace_core.errors import BadField, BadInput, closest
from headrace_core.kube.objects import Object, dig
from manifests.kinds.inference_service.interpret import parse_service
from manifests.kinds.inference_service.key_sources import refuse_key_file
from manifests.kinds.inference_service.runtime import RUNTIME_KINDS, runtime_name
from manifests.names import predictor_name
from manifests.parse.documents import Document, find_object, manifest_files, read_documents
from manifests.render.hardware import allocatable
from manifests.spec import ServiceSpec

EXAMPLE = Path(__file__).parent / "examples" / "smollm2.yaml"
KIND = "InferenceService"
_SCALERS = ("ScaledObject", "HorizontalPodAutoscaler")


def read_services(paths: Sequence[Path], local: bool = False) -> list[ServiceSpec]:
    """Every service in some files and folders. Each file that is named must hold an object."""
    return require_services(read_all(paths), paths, local)


def require_services(
    documents: Sequence[Document], paths: Sequence[Path], local: bool = False
) -> list[ServiceSpec]:
    services = services_in(documents, local=local)
    if not services:
        has_job = any(str(d.body["kind"]).endswith("Job") for d in documents)
        hint = "; a training job is for `headrace job`" * has_job
        raise BadInput(f"{', '.join(map(str, paths))}: no {KIND} found{hint}")
    return services


def read_all(paths: Sequence[Path]) -> list[Document]:
    documents = []
    for path in paths:
        for file in manifest_files(path):
            # An editor empties a file before it writes it, and that must not read as a removal.
            if not (found := read_documents(file)):
                raise BadInput(f"{file}: is empty; no {KIND} found")
            documents += found
    return documents


def services_in(
    documents: Sequence[Document], for_cluster: bool = False, local: bool = False
) -> list[ServiceSpec]:
    services = []
    first_seen: dict[str, str] = {}
    scalers = [d for d in documents if d.body.get("kind") in _SCALERS]
    for document in filter(is_service, documents):
        try:
            service = parse_service(document.body, find_runtime(documents, document), local)
            if for_cluster:
                refuse_key_file(service)
        except BadField as error:
            raise BadInput(f"{document.locate(error.path)}: {error}") from None
        here = document.locate(("metadata", "name"))
        if service.key in first_seen:
            raise BadInput(
                f"{here}: metadata.name: {service.name} is also defined at "
                f"{first_seen[service.key]}; rename one"
            )
        first_seen[service.key] = here
        warnings = (*service.warnings, *_other_scalers(scalers, service))
        services.append(replace(service, warnings=warnings))
    return services


def find_runtime(documents: Sequence[Document], service: Document) -> Object | None:
    if not (name := runtime_name(service.body)):
        return None
    own, shared = RUNTIME_KINDS
    namespace = dig(service.body, "metadata", "namespace") or "default"
    anywhere = (d.body for d in documents if d.body.get("kind") == shared)
    return find_object(documents, own, namespace, name) or next(
        (body for body in anywhere if dig(body, "metadata", "name") == name), None
    )


def _other_scalers(scalers: Sequence[Document], service: ServiceSpec) -> list[str]:
    return [
        f"the {d.body['kind']} at {d.locate()} has no effect; use scaleTarget and the bounds"
        for d in scalers
        if dig(d.body, "spec", "scaleTargetRef", "name") == predictor_name(service.name)
    ]


def nodes_in(documents: Iterable[Document]) -> list[Object]:
    """As `kubectl get nodes -o yaml` writes them."""
    nodes = []
    for document in documents:
        if document.body.get("kind") == "Node":
            try:
                allocatable(document.body)
                dict(dig(document.body, "metadata", "labels") or {})
            except (AttributeError, TypeError, ValueError):
                problem = "a Node needs mappings of labels and of allocatable quantities"
                raise BadInput(f"{document.locate()}: {problem}") from None
            nodes.append(document.body)
    return nodes


def is_service(document: Document) -> bool:
    """Also true when the kind is misspelt or missing, so that it is reported, not skipped."""
    kind = document.body.get("kind")
    return not isinstance(kind, str) or closest(kind, [KIND]) is not None
