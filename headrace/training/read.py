"""Finds the training jobs among manifests, and parses each into a `Job`."""

from collections.abc import Sequence
from dataclasses import replace

from headrace.training.job import Job, JobPolicy, RunTarget
from headrace_core.errors import BadField, BadInput, bounded_warnings, closest
from headrace_core.kube.objects import Object
from manifests.parse.documents import Document
from manifests.parse.metadata import (
    NETWORK_TIER_ANNOTATION,
    NODE_WAIT_ANNOTATION,
    validate_headrace_annotation,
    validate_names,
)
from manifests.parse.validation import validate_as
from manifests.render.gang import MIN_NODE_WAIT_S

KINDS = ("PyTorchJob", "MPIJob", "TrainJob")
MAX_NAME = 45  # leaves a label's 63 characters room for a rank and an attempt


def is_job(document: Document) -> bool:
    """Returns whether a document is a job. A misspelt kind counts, so that it is reported."""
    return closest(str(document.body.get("kind")), KINDS) is not None


def jobs_in(documents: Sequence[Document], target: RunTarget) -> list[Job]:
    """Parses every job among the documents. An error names the file and line."""
    jobs = []
    for document in filter(is_job, documents):
        try:
            jobs.append(parse_job(document.body, target))
        except BadField as error:
            raise BadInput(f"{document.locate(error.path)}: {error}") from None
    return jobs


def one_job(documents: Sequence[Document], target: RunTarget) -> Job:
    """Parses the only job among the documents, and refuses none or several."""
    if len(jobs := jobs_in(documents, target)) == 1:
        return jobs[0]
    files = ", ".join(dict.fromkeys(document.file for document in documents))
    if not jobs:
        others = ", ".join(dict.fromkeys(str(d.body.get("kind")) for d in documents))
        raise BadInput(f"{files}: no {', '.join(KINDS[:-1])} or {KINDS[-1]} found, only {others}")
    raise BadInput(f"{files}: holds {len(jobs)} jobs; give each a file of its own")


def parse_job(body: Object, target: RunTarget) -> Job:
    """Validates one job manifest and fills in its defaults. Raises `BadField`."""
    # Imported here, so that `check` pays nothing for them when it reads only services.
    from headrace.training import schema
    from headrace.training.kinds.mpi import read_mpi
    from headrace.training.kinds.pytorch import read_pytorch
    from headrace.training.kinds.trainjob import read_trainjob

    kind = closest(str(body["kind"]), KINDS) or ""
    schemas = dict(zip(KINDS, (schema.PyTorchJob, schema.MpiJob, schema.TrainJob), strict=True))
    manifest = validate_as(schemas[kind], body)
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
    target = target._replace(namespace=metadata.to_object().get("namespace") or target.namespace)
    if isinstance(manifest, schema.PyTorchJob):
        job = read_pytorch(manifest, target)
    elif isinstance(manifest, schema.MpiJob):
        job = read_mpi(manifest, target)
    else:
        assert isinstance(manifest, schema.TrainJob)
        job = read_trainjob(manifest, target)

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
    wait_s = int(metadata.annotations.get(NODE_WAIT_ANNOTATION, JobPolicy.node_wait_s))
    return replace(
        job,
        policy=replace(
            job.policy,
            node_wait_s=max(wait_s, MIN_NODE_WAIT_S),
            waits_for_nodes=NODE_WAIT_ANNOTATION in metadata.annotations,
        ),
        wants_fabric=metadata.annotations.get(NETWORK_TIER_ANNOTATION) == "best",
        warnings=bounded_warnings(warnings),
    )
