"""Finds the training jobs among manifests, and parses each into a `Job`."""

import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from headrace.training.job import Job, JobPolicy, RunTarget
from headrace.training.runtimes.catalog import CLUSTER_WIDE, Catalog, ClusterRuntimes
from headrace_core.errors import BadField, BadInput, bounded_warnings, closest
from headrace_core.kube.objects import Object, dig
from manifests.parse.documents import Document
from manifests.parse.metadata import (
    NETWORK_TIER_ANNOTATION,
    NODE_WAIT_ANNOTATION,
    to_valid_name,
    validate_headrace_annotation,
    validate_names,
)
from manifests.parse.validation import validate_as
from manifests.render.gang import MIN_NODE_WAIT_S

if TYPE_CHECKING:
    from headrace.training.schema import Manifest

KINDS = ("PyTorchJob", "MPIJob", "TrainJob")
MAX_NAME = 45  # leaves a label's 63 characters room for a rank and an attempt
# As in Kubernetes, a generated name ends in five characters that cannot spell a word.
_SUFFIX_CHARACTERS, _SUFFIX_LENGTH = "bcdfghjklmnpqrstvwxz2456789", 5


class WantedRuntime(NamedTuple):
    """A runtime that a job names, and that a cluster may have."""

    namespace: str
    name: str


def is_job(document: Document) -> bool:
    """Returns whether a document is a job. A misspelt kind counts, so that it is reported."""
    return closest(str(document.body.get("kind")), KINDS) is not None


def jobs_in(documents: Sequence[Document], target: RunTarget) -> list[Job]:
    """Parses every job among the documents. An error names the file and line."""
    jobs, catalog = [], Catalog(documents)
    for document in filter(is_job, documents):
        with _locating_errors(document):
            jobs.append(parse_job(document.body, target, catalog))
    return jobs


def one_job(
    documents: Sequence[Document], target: RunTarget, cluster: ClusterRuntimes | None = None
) -> Job:
    """Parses the only job among the documents, and refuses none or several."""
    document = _only_job(documents)
    with _locating_errors(document):
        return parse_job(document.body, target, Catalog(documents, cluster))


def wanted_runtime(documents: Sequence[Document], target: RunTarget) -> WantedRuntime | None:
    """Returns the runtime that the only job names, unless the files define it or it needs none."""
    from headrace.training.schema import TrainJob

    document = _only_job(documents)
    with _locating_errors(document):
        manifest = _validate(document.body)
    if not isinstance(manifest, TrainJob):
        return None
    ref, namespace = manifest.spec.runtime_ref, _namespace(manifest, target)
    if Catalog(documents).in_files(ref.name, ref.kind or CLUSTER_WIDE):
        return None
    return WantedRuntime(namespace, ref.name)


def _only_job(documents: Sequence[Document]) -> Document:
    if len(jobs := list(filter(is_job, documents))) == 1:
        return jobs[0]
    files = ", ".join(dict.fromkeys(document.file for document in documents))
    if not jobs:
        others = ", ".join(dict.fromkeys(str(d.body.get("kind")) for d in documents))
        raise BadInput(f"{files}: no {', '.join(KINDS[:-1])} or {KINDS[-1]} found, only {others}")
    raise BadInput(f"{files}: holds {len(jobs)} jobs; give each a file of its own")


@contextmanager
def _locating_errors(document: Document) -> Iterator[None]:
    try:
        yield
    except BadField as error:
        raise BadInput(f"{document.locate(error.path)}: {error}") from None


def _validate(body: Object) -> "Manifest":
    """Checks all of a job that depends on no runtime and no target. Raises `BadField`."""
    from headrace.training import schema
    from headrace.training.runtimes.overrides import validate_overrides

    kind = closest(str(body["kind"]), KINDS) or ""
    schemas = dict(zip(KINDS, (schema.PyTorchJob, schema.MpiJob, schema.TrainJob), strict=True))
    manifest = validate_as(schemas[kind], _with_generated_name(body))
    metadata = manifest.metadata
    validate_names(metadata)
    if len(metadata.name) > MAX_NAME:
        raise BadField(("metadata", "name"), f"must have at most {MAX_NAME} characters")
    for name, value in metadata.annotations.items():
        validate_headrace_annotation(
            name,
            value,
            (NETWORK_TIER_ANNOTATION, NODE_WAIT_ANNOTATION),
            ("metadata", "annotations", name),
        )
    if isinstance(manifest, schema.TrainJob):
        validate_overrides(manifest.spec)
    return manifest


def _with_generated_name(body: Object) -> Object:
    """Names a job that has only `generateName`. As in Kubernetes, a long prefix is cut."""
    prefix = dig(body, "metadata", "generateName")
    if not prefix or dig(body, "metadata", "name"):
        return body
    if not isinstance(prefix, str) or not re.fullmatch("[a-z][-a-z0-9]*", prefix):
        raise BadField(
            ("metadata", "generateName"),
            "must be lower-case letters, digits and dashes, starting with a letter; "
            f"try {to_valid_name(str(prefix))}-",
        )
    suffix = "".join(secrets.choice(_SUFFIX_CHARACTERS) for _ in range(_SUFFIX_LENGTH))
    name = prefix[: MAX_NAME - _SUFFIX_LENGTH] + suffix
    return body | {"metadata": body["metadata"] | {"name": name}}


def _namespace(manifest: "Manifest", target: RunTarget) -> str:
    return manifest.metadata.to_object().get("namespace") or target.namespace


def parse_job(body: Object, target: RunTarget, catalog: Catalog | None = None) -> Job:
    """Validates one job manifest and fills in its defaults.

    Raises `BadField`, or `BadRuntime` if the fault lies in the runtime that the job names.
    """
    # Imported here, so that `check` pays nothing for them when it reads only services.
    from headrace.training import schema
    from headrace.training.kinds.mpi import read_mpi
    from headrace.training.kinds.pytorch import read_pytorch
    from headrace.training.kinds.trainjob import find_runtime, read_trainjob

    manifest = _validate(body)
    metadata, annotations = manifest.metadata, manifest.metadata.annotations
    target = target._replace(namespace=_namespace(manifest, target))
    if isinstance(manifest, schema.PyTorchJob):
        job = read_pytorch(manifest, target)
    elif isinstance(manifest, schema.MpiJob):
        job = read_mpi(manifest, target)
    else:
        assert isinstance(manifest, schema.TrainJob)
        runtime = find_runtime(manifest, catalog or Catalog(), target)
        job = read_trainjob(manifest, runtime, target)
        annotations = {**runtime.annotations, **annotations}

    warnings = list(job.warnings)
    if "kueue.x-k8s.io/queue-name" in metadata.labels:
        warnings.append("Kueue's queue is ignored: Headrace suspends and resumes the gang itself")
    for rank in job.ranks:
        if priority_class := rank.template["spec"].get("priorityClassName"):
            warnings.append(
                f"with the priority {priority_class}, the job may not give way to services"
            )
        if NETWORK_TIER_ANNOTATION in rank.template["metadata"]["annotations"]:
            warnings.append(
                f"{NETWORK_TIER_ANNOTATION} has no effect on a pod; put it on the job's metadata"
            )
    wait_s = int(annotations.get(NODE_WAIT_ANNOTATION, JobPolicy.node_wait_s))
    return replace(
        job,
        policy=replace(
            job.policy,
            node_wait_s=max(wait_s, MIN_NODE_WAIT_S),
            waits_for_nodes=NODE_WAIT_ANNOTATION in annotations,
        ),
        wants_fabric=annotations.get(NETWORK_TIER_ANNOTATION) == "best",
        warnings=bounded_warnings(warnings),
    )
