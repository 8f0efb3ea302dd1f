"""Renders a job's Kubernetes objects: a plain Job for each rank, and a headless Service.

One Indexed Job would not do: ranks may differ in image and resources, and a worker's RANK, which is
its index plus one, could only be worked out by a shell in the user's image.
"""

from collections.abc import Sequence
from typing import NamedTuple

from headrace.training.job import Job, Rank
from headrace.training.kinds import common
from headrace.training.kinds.mpi import SSHD
from headrace.training.lifecycle import SUSPENDED_BY_USER, WAITS_FOR_GPUS, JobState
from headrace.training.record import (
    ATTEMPT_LABEL,
    JOB_LABEL,
    RANK_LABEL,
    RECORD_LABEL,
    JobRecord,
    record_name,
)
from headrace_core.kube.objects import Object
from manifests.accelerators import requested_accelerators
from manifests.names import DEFAULT_CONTAINER_ANNOTATION, JOB_PRIORITY
from manifests.parse.merge import merge
from manifests.render.gang import GangNetwork, gang_pod_template, headless_service
from manifests.render.hardware import (
    NO_FABRIC_WARNING,
    Fabric,
    find_fabric,
    with_accelerators,
    with_fabric,
)
from manifests.render.volumes import SHARED_MEMORY

_DEADLINE_MARGIN_S = 30
# A Job counts a pod as failed once it sees it stopping. Were a preempted rank to save its work
# and exit with 0 before that, it would count as finished.
_PRE_STOP_DELAY = {"preStop": {"exec": {"command": ["sleep", "2"]}}}


class RenderedJob(NamedTuple):
    """A job's objects, and the warnings for its user."""

    objects: list[Object]  # in the order to make them; the record is the last
    warnings: list[str]


def render_job(
    job: Job, nodes: Sequence[Object], priority_class: str = JOB_PRIORITY, *, queued: bool = False
) -> RenderedJob:
    """Returns the objects of a job's first attempt. `nodes` decide which fabric it gets.

    A job that is `queued` begins suspended, and starts when its GPUs are free.
    """
    gang = GangNetwork(job.name, job.name, tuple(rank.hostname for rank in job.ranks))
    fabric_ranks = [
        r
        for r in job.ranks
        if job.wants_fabric and (r.role.name != "launcher" or requested_accelerators(r.main))
    ]
    fabrics = {rank.role: find_fabric(nodes, rank.template["spec"]) for rank in fabric_ranks}
    lacks_fabric = job.wants_fabric and not (fabrics and all(fabrics.values()))
    ranks = []
    for number, rank in enumerate(job.ranks):
        template = _template(rank, fabrics.get(rank.role), priority_class)
        ranks.append(
            _rank_job(
                job,
                rank,
                gang_pod_template(template, gang, number),
                suspend=job.suspended or queued,
            )
        )

    service = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": job.name}}
    service["spec"] = headless_service({JOB_LABEL: job.name})
    state = JobState()
    if job.suspended:
        state = JobState("Suspended", SUSPENDED_BY_USER, suspended_by_user=True)
    elif queued:
        state = JobState("Suspended", WAITS_FOR_GPUS)
    record = JobRecord(job.kind, tuple(rank.role for rank in job.ranks), job.policy, state)
    metadata = {"name": record_name(job.name), "labels": {RECORD_LABEL: "true"}}
    record_config_map = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": metadata,
        "data": record.data(),
    }
    job_metadata = {"metadata": {"namespace": job.namespace, "labels": {JOB_LABEL: job.name}}}
    objects = [
        merge(item, job_metadata) for item in [*job.objects, service, *ranks, record_config_map]
    ]
    warnings = list(job.warnings)
    if lacks_fabric:
        warnings.append(NO_FABRIC_WARNING)
    return RenderedJob(objects, warnings)


def _template(rank: Rank, fabric: Fabric | None, priority_class: str) -> Object:
    """Returns a rank's pod template, with shared memory, the fabric and our defaults added."""
    template = common.with_env(rank.template, {"PYTHONUNBUFFERED": 1})
    template = common.with_volume(template, "shm", SHARED_MEMORY.source, "/dev/shm")
    template = common.with_fields(
        template, lifecycle=_PRE_STOP_DELAY | (rank.main.get("lifecycle") or {})
    )
    if fabric and rank.main.get("command") == SSHD:  # sshd does not pass its environment on
        settings = " ".join(f"{name}=$({name})" for name in fabric.env)
        template = common.with_fields(template, command=[*SSHD, "-o", f"SetEnv={settings}"])
    spec = with_accelerators(with_fabric(template["spec"], fabric) if fabric else template["spec"])
    defaults = {
        "priorityClassName": priority_class,
        "enableServiceLinks": False,
        # As process 1, a program with no handler would ignore SIGTERM, and keep a service waiting.
        "shareProcessNamespace": not spec.get("hostPID"),
    }
    spec = defaults | spec | {"restartPolicy": "Never"}  # ranks start again only together
    return template | {
        "spec": {name: value for name, value in spec.items() if value not in ("", [])}
    }


def _rank_job(job: Job, rank: Rank, template: Object, *, suspend: bool) -> Object:
    """Returns the batch/v1 Job that runs one rank once."""
    labels = {JOB_LABEL: job.name, RANK_LABEL: rank.role.name, ATTEMPT_LABEL: "0"}
    kubeflow_labels = {"training.kubeflow.org/job-name": job.name}
    main = {
        DEFAULT_CONTAINER_ANNOTATION: rank.main["name"]
    }  # a webhook may put its own container first
    spec = {
        "completions": 1,
        "parallelism": 1,
        "backoffLimit": 0,
        "suspend": suspend,
        "template": merge(
            template, {"metadata": {"labels": kubeflow_labels | labels, "annotations": main}}
        ),
    }
    if job.policy.deadline_s:  # holds even when no controller reconciles the job
        spec["activeDeadlineSeconds"] = job.policy.deadline_s + _DEADLINE_MARGIN_S
    metadata = {"name": rank.hostname, "labels": labels}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def next_attempt(rank_job: Object, attempt: int) -> Object:
    """Returns a suspended copy of a rank's Job, since one that has ended cannot run again."""
    metadata, spec = rank_job["metadata"], rank_job["spec"]
    template, number = spec["template"], {ATTEMPT_LABEL: str(attempt)}
    generated = ("controller-uid", "job-name")
    labels = {
        name: value
        for name, value in template["metadata"]["labels"].items()
        if name.removeprefix("batch.kubernetes.io/") not in generated
    }
    template = template | {"metadata": template["metadata"] | {"labels": labels | number}}
    copied = {name: value for name, value in spec.items() if name != "selector"}
    return {
        "metadata": {
            "name": f"{template['spec']['hostname']}-r{attempt}",
            "labels": metadata["labels"] | number,
            "ownerReferences": metadata.get("ownerReferences", []),
        },
        "spec": copied | {"suspend": True, "template": template},
    }
