"""Reads a job's record, Jobs and pods from the cluster."""

import asyncio
import re
from typing import NamedTuple

from headrace.training.job import Role
from headrace.training.lifecycle import RankStatus
from headrace.training.record import (
    ATTEMPT_LABEL,
    JOB_LABEL,
    RANK_LABEL,
    RECORD_LABEL,
    JobRecord,
    record_name,
)
from headrace_core.errors import BadInput
from headrace_core.kube import pods as pod_status
from headrace_core.kube.client import CONFIG_MAPS, PODS, KubeClient, Resource
from headrace_core.kube.events import pod_creation_problem, pod_setup_problem
from headrace_core.kube.objects import Object, dig
from manifests.accelerators import requested_accelerators
from manifests.names import DEFAULT_CONTAINER_ANNOTATION

JOBS = Resource("batch/v1", "jobs")
_NO_POD_AFTER_S = 2  # by which time a Job has made its pod, unless that was refused
_NOT_SET_UP_AFTER_S = 5
_REREAD_AFTER_S = 0.1


class NoSuchJob(BadInput):
    """The namespace has no job of that name."""


class JobSnapshot(NamedTuple):
    """A job's objects at one moment. Its Jobs and pods are those of every attempt."""

    config_map: Object
    record: JobRecord
    jobs: list[Object]
    pods: list[Object]

    @property
    def namespace(self) -> str:
        return str(self.config_map["metadata"]["namespace"])

    def current(self, items: list[Object]) -> dict[str, Object]:
        """Returns the Jobs or pods of the current attempt, by rank."""
        return {rank_of(i): i for i in items if attempt_of(i) == self.record.state.attempt}


def rank_of(item: Object) -> str:
    return str(dig(item, "metadata", "labels", RANK_LABEL))


def attempt_of(item: Object) -> int:
    text = str(dig(item, "metadata", "labels", ATTEMPT_LABEL))
    return int(text) if text.isdecimal() else 0


def check_job_name(namespace: str, name: str) -> None:
    """Refuses a name that could not be a job's, before it goes into a path or a selector."""
    if not re.fullmatch(r"[a-z0-9][-a-z0-9]*/[a-z][-a-z0-9]*", f"{namespace}/{name}"):
        raise NoSuchJob(f"{namespace}/{name} cannot be the name of a job")


async def list_job_objects(
    api: KubeClient, namespace: str, name: str, kind: Resource
) -> list[Object]:
    """Lists the objects of one resource that carry a job's label."""
    listing = await api.list_all(kind.path(namespace), labelSelector=f"{JOB_LABEL}={name}")
    return listing.items


async def read_job(api: KubeClient, namespace: str, name: str) -> JobSnapshot:
    """Reads a consistent snapshot of a job. Raises `NoSuchJob`."""
    check_job_name(namespace, name)
    while not (snapshot := await _read_unless_changed(api, namespace, name)):
        await asyncio.sleep(_REREAD_AFTER_S)
    return snapshot


async def _read_unless_changed(api: KubeClient, namespace: str, name: str) -> JobSnapshot | None:
    """Reads a job, or returns None if a new attempt may have begun since its record was read."""
    config_map = await api.get(CONFIG_MAPS.path(namespace, record_name(name)))
    labels = dig(config_map, "metadata", "labels") or {}
    if not config_map or RECORD_LABEL not in labels or labels.get(JOB_LABEL) != name:
        raise NoSuchJob(f"there is no job {name} in {namespace}; `headrace job status` lists them")
    # Pods first: one that has gone is then sure to be counted in its Job's status.
    pods = await list_job_objects(api, namespace, name, PODS)
    jobs = await list_job_objects(api, namespace, name, JOBS)
    snapshot = JobSnapshot(config_map, JobRecord.from_object(config_map), jobs, pods)
    jobs_missing = len(snapshot.current(jobs)) < len(snapshot.record.roles)
    if jobs_missing and await api.get(CONFIG_MAPS.path_of(config_map)) != config_map:
        return None
    return snapshot


async def rank_statuses(api: KubeClient, snapshot: JobSnapshot, now_s: float) -> list[RankStatus]:
    """Returns every rank's status. For one that is slow to start, events give the cause."""
    jobs, pods = snapshot.current(snapshot.jobs), snapshot.current(snapshot.pods)
    ranks = [
        rank_status(role, jobs.get(role.name), pods.get(role.name))
        for role in snapshot.record.roles
    ]
    for index, rank in enumerate(ranks):
        name, waited_s = rank.role.name, now_s - rank.since_s
        if rank.stage == "unscheduled" and name not in pods and waited_s > _NO_POD_AFTER_S:
            problem = await pod_creation_problem(api, jobs[name])
        elif rank.stage == "starting" and not rank.cause and waited_s > _NOT_SET_UP_AFTER_S:
            problem = await pod_setup_problem(api, pods[name], now_s)
        else:
            continue
        ranks[index] = rank._replace(cause=problem.message if problem else "")
        break  # one cause is enough, and each costs a request
    return ranks


def rank_status(role: Role, job: Object | None, pod: Object | None) -> RankStatus:
    """Derives a rank's status from its Job and its pod."""
    no_restart = role._replace(restart="Never")
    if not job:
        return RankStatus(no_restart, "ended", 0, 1, "lost its Job, which was deleted")
    if pod_status.condition(job, "FailureTarget").get("reason") == "DeadlineExceeded":
        return RankStatus(no_restart, "ended", 0, 1, "ran past the job's deadline")
    began = dig(job, "status", "startTime") or job["metadata"]["creationTimestamp"]
    if not pod or "deletionTimestamp" in pod["metadata"]:
        if dig(job, "status", "succeeded"):
            ended = job["status"].get("completionTime", began)
            return RankStatus(role, "ended", pod_status.parse_timestamp_s(ended))
        counted = dig(job, "status", "failed") or dig(job, "status", "uncountedTerminatedPods")
        if pod or counted:
            return RankStatus(
                role, "preempted", cause=_disruption(pod or {}) or "had its pod deleted"
            )
        return RankStatus(role, "unscheduled", pod_status.parse_timestamp_s(began))

    reason, scheduled_s = dig(pod, "status", "reason") or "", pod_status.scheduled_at_s(pod)
    if reason == "Evicted" and role.part == "helper":  # as MPIJob has it
        return RankStatus(no_restart, "ended", scheduled_s, 137, "was evicted")
    if disruption := _disruption(pod):
        return RankStatus(role, "preempted", cause=disruption)
    if end := dig(main_container_status(pod), "state", "terminated"):
        cause = {"OOMKilled": "was killed for lack of memory"}.get(end.get("reason"), "")
        if reason or end.get("reason") == "StartError":
            cause = f"was stopped: {dig(pod, 'status', 'message') or end.get('message')}"
        ended_s = (
            pod_status.parse_timestamp_s(end["finishedAt"])
            if end.get("finishedAt")
            else scheduled_s
        )
        return RankStatus(role, "ended", ended_s, end["exitCode"], cause)
    if pod_status.has_ended(pod):
        return RankStatus(
            role, "ended", scheduled_s, 1, f"was stopped: {dig(pod, 'status', 'message')}"
        )
    has_gpus = any(map(requested_accelerators, dig(pod, "spec", "containers") or []))
    if dig(main_container_status(pod), "state", "running"):
        return RankStatus(role, "running", scheduled_s, has_gpus=has_gpus)
    problem = pod_status.pod_problem(pod)
    cause = problem.message if problem else ""
    if pod["spec"].get("nodeName"):
        return RankStatus(role, "starting", scheduled_s, cause=cause, has_gpus=has_gpus)
    lacks_gpus = bool(problem and problem.reason == "NoFreeGPUs")
    return RankStatus(role, "unscheduled", scheduled_s, cause=cause, lacks_gpus=lacks_gpus)


def main_container_status(pod: Object) -> Object | None:
    """Returns the main container's status, or that of an init container that failed."""
    if dig(pod, "status", "phase") == "Failed":
        sidecars = {
            c["name"] for c in pod["spec"].get("initContainers", []) if c.get("restartPolicy")
        }
        for status in dig(pod, "status", "initContainerStatuses") or []:
            if dig(status, "state", "terminated", "exitCode") and status["name"] not in sidecars:
                return dict(status)
    main = dig(pod, "metadata", "annotations", DEFAULT_CONTAINER_ANNOTATION)
    statuses = dig(pod, "status", "containerStatuses") or []
    return next((status for status in statuses if status["name"] == main), None)


def _disruption(pod: Object) -> str:
    """Says how the cluster took a pod away; empty if it did not."""
    if str(dig(pod, "status", "reason")).startswith(("OutOf", "UnexpectedAdmissionError")):
        return "was turned away by its node"
    target = pod_status.condition(pod, "DisruptionTarget")
    if target.get("status") != "True":
        return ""
    return "was preempted" if target.get("reason") == "PreemptionByScheduler" else "was evicted"
