"""Reads manifest files into `ServiceSpec`s, and gives each error its file and line."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from headrace_core.errors import BadField, BadInput, bounded_warnings
from headrace_core.kube.objects import Object, dig
from manifests.accelerators import allocatable
from manifests.kinds.bases import BadBaseField, BaseName
from manifests.kinds.inference_service.api_key_sources import refuse_key_file
from manifests.kinds.inference_service.server_inputs import UnknownSetting
from manifests.kinds.llm_inference_service.configs import validate_config
from manifests.kinds.llm_inference_service.schema import CONFIG_KIND
from manifests.kinds.table import Kind, kind_of
from manifests.name_clashes import name_clash_warnings
from manifests.names import predictor_name
from manifests.parse.documents import Document, find_object, manifest_files, read_documents
from manifests.parse.environment import ObjectLookup, lookup_in
from manifests.parse.priority import resolve_priority
from manifests.parse.schema import Metadata
from manifests.spec import ServiceSpec

EXAMPLE = Path(__file__).parent / "examples" / "smollm2.yaml"
_KIND = "InferenceService"
_SCALER_KINDS = ("ScaledObject", "HorizontalPodAutoscaler")


def read_service_specs(paths: Sequence[Path], local: bool = False) -> list[ServiceSpec]:
    """Reads every service in some files and folders. Raises `BadInput` if there is none."""
    return require_service_specs(read_manifests(paths), paths, local)


def read_manifests(paths: Sequence[Path]) -> list[Document]:
    """Reads the objects, of any kind, in some files and folders. Each file must hold one."""
    documents = []
    for path in paths:
        for file in manifest_files(path):
            file_documents = read_documents(file)
            # An editor empties a file before it writes it, and that must not read as a removal.
            if not file_documents:
                raise BadInput(f"{file}: is empty; no {_KIND} found")
            documents += file_documents
    return documents


def require_service_specs(
    documents: Sequence[Document], paths: Sequence[Path], local: bool = False
) -> list[ServiceSpec]:
    """Returns the services among the documents from `paths`. Raises `BadInput` if there is none."""
    services = service_specs_in(documents, local=local)
    if not services:
        message = f"{', '.join(map(str, paths))}: no {_KIND} found"
        if any(str(document.body["kind"]).endswith("Job") for document in documents):
            message += "; a training job is for `headrace job`"
        elif any(document.body["kind"] == CONFIG_KIND for document in documents):
            message += "; add the file of a service that names this config in its baseRefs"
        raise BadInput(message)
    return services


def service_specs_in(
    documents: Sequence[Document], for_cluster: bool = False, local: bool = False
) -> list[ServiceSpec]:
    """Parses each service among the documents, in order. Raises `BadInput`.

    `for_cluster` refuses what works only on one machine. `local` replaces custom containers with
    Headrace's own engine, since `headrace up` runs no images.
    """
    services = []
    location_by_key: dict[str, str] = {}
    scalers = [document for document in documents if document.body.get("kind") in _SCALER_KINDS]
    classes = _priority_classes(documents)
    for document, kind in service_documents(documents):
        try:
            bases, lookup = find_bases(documents, document), lookup_for(documents, document)
            service = kind.parse(document.body, bases, local, lookup)
            if for_cluster:
                refuse_key_file(service)
        except BadBaseField as error:
            base = next(each for each in documents if each.body is error.base)
            raise BadField((), f"{base.locate(error.base_path)}: {error}") from None
        except BadField as error:
            located = UnknownSetting if isinstance(error, UnknownSetting) else BadField
            raise located((), f"{document.locate(error.path)}: {error}") from None
        location = document.locate(("metadata", "name"))
        if service.key in location_by_key:
            raise BadInput(
                f"{location}: metadata.name: {service.name} is also defined at "
                f"{location_by_key[service.key]}; rename one"
            )
        location_by_key[service.key] = location
        warnings = (*service.warnings, *bounded_warnings(_scaler_warnings(scalers, service)))
        value, preempts = resolve_priority(service.pod, classes) or (None, True)
        services.append(replace(service, warnings=warnings, priority=value, preempts=preempts))
    clashes = name_clash_warnings(services)
    return [replace(s, warnings=s.warnings + bounded_warnings(clashes[s.key])) for s in services]


def configs_in(documents: Iterable[Document]) -> list[Metadata]:
    """Validates each LLMInferenceServiceConfig by itself, and returns their metadata."""
    configs = []
    for document in documents:
        if document.body.get("kind") == CONFIG_KIND:
            try:
                configs.append(validate_config(document.body).metadata)
            except BadField as error:
                raise BadInput(f"{document.locate(error.path)}: {error}") from None
    return configs


def is_inference_service(document: Document) -> bool:
    """Returns whether a document is meant to be a service, of either kind."""
    return kind_of(document.body) is not None


def service_documents(documents: Iterable[Document]) -> list[tuple[Document, Kind]]:
    """Returns the documents that are meant to be services, each with its kind."""
    return [(document, kind) for document in documents if (kind := kind_of(document.body))]


def find_bases(documents: Sequence[Document], manifest: Document) -> list[Object]:
    """Finds the runtime or the configs that a service's manifest names."""
    kind = kind_of(manifest.body)
    return kind.find_bases(manifest.body, partial(find_base, documents)) if kind else []


def find_base(documents: Sequence[Document], place: BaseName) -> Object | None:
    if place.namespace:
        return find_object(documents, place.kind, place.namespace, place.name)
    of_kind = (document.body for document in documents if document.body.get("kind") == place.kind)
    return next((body for body in of_kind if dig(body, "metadata", "name") == place.name), None)


def lookup_for(documents: Sequence[Document], manifest: Document) -> ObjectLookup:
    """Returns the lookup of the Secrets and ConfigMaps that a manifest can refer to."""
    return lookup_in(documents, dig(manifest.body, "metadata", "namespace") or "default")


def nodes_in(documents: Iterable[Document]) -> list[Object]:
    """Returns the Nodes among the documents, as from `kubectl get nodes -o yaml`."""
    nodes = []
    for document in documents:
        if document.body.get("kind") != "Node":
            continue
        try:  # Rendering reads these two, and could no longer name the file.
            allocatable(document.body)
            dict(dig(document.body, "metadata", "labels") or {})
        except (AttributeError, TypeError, ValueError):
            problem = "a Node needs mappings of labels and of allocatable quantities"
            raise BadInput(f"{document.locate()}: {problem}") from None
        nodes.append(document.body)
    return nodes


def _priority_classes(documents: Iterable[Document]) -> list[Object]:
    classes = [document for document in documents if document.body.get("kind") == "PriorityClass"]
    for document in classes:
        if type(document.body.get("value")) is not int:
            problem = "value: a PriorityClass needs a whole number, such as `value: 1000`"
            raise BadInput(f"{document.locate(('value',))}: {problem}")
    return [document.body for document in classes]


def _scaler_warnings(scalers: Sequence[Document], service: ServiceSpec) -> list[str]:
    """Warns of each HPA or ScaledObject that targets the Deployment KServe would have made."""
    return [
        f"the {scaler.body['kind']} at {scaler.locate()} has no effect; "
        "use scaleTarget and the bounds"
        for scaler in scalers
        if dig(scaler.body, "spec", "scaleTargetRef", "name") == predictor_name(service.name)
    ]
