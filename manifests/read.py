"""From files to services."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from manifests.documents import Document, manifest_files, read_documents
from manifests.errors import BadField, BadInput, closest
from manifests.interpret import interpret
from manifests.keys import refuse_key_file
from manifests.kube.names import Object, dig
from manifests.service import Service

EXAMPLE = Path(__file__).parent / "examples" / "smollm2.yaml"
KIND = "InferenceService"


def read_services(paths: Sequence[Path]) -> list[Service]:
    """Every service in some files and folders. Each file that is named must hold an object."""
    services = services_in(read_all(paths))
    if not services:
        raise BadInput(f"{', '.join(map(str, paths))}: no {KIND} found")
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


def services_in(documents: Iterable[Document], for_cluster: bool = False) -> list[Service]:
    services = []
    first_seen: dict[str, str] = {}
    for document in filter(is_service, documents):
        try:
            service = interpret(document.body)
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
        services.append(service)
    return services


def find_object(
    documents: Iterable[Document], kind: str, namespace: str, name: str
) -> Object | None:
    return next(
        (d.body for d in documents if d.body.get("kind") == kind and is_named(d, namespace, name)),
        None,
    )


def is_named(document: Document, namespace: str, name: str) -> bool:
    metadata = document.body.get("metadata")
    return (dig(metadata, "namespace") or "default", dig(metadata, "name")) == (namespace, name)


def is_service(document: Document) -> bool:
    """Also true when the kind is misspelt or missing, so that it is reported, not skipped."""
    kind = document.body.get("kind")
    return not isinstance(kind, str) or closest(kind, [KIND]) is not None
