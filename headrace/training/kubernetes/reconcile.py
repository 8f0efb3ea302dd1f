"""Reconciles one job: records its next state, and makes its ranks' Jobs match that.

The controller and a waiting `headrace job run` both do this, and need no leader election. The
record is written only if nobody else has written it, and every action follows from the record.
"""

import time
from contextlib import suppress
from dataclasses import replace

from headrace.training.kubernetes.capacity import CapacityCache, could_hold_some_gpus, should_start
from headrace.training.kubernetes.observe import (
    JOBS,
    JobSnapshot,
    attempt_of,
    main_container_status,
    rank_of,
    rank_statuses,
)
from headrace.training.lifecycle import LAST_LINES, JobState, may_resume, next_state, resumed
from headrace.training.render import next_attempt
from headrace_core.kube import pods as pod_status
from headrace_core.kube.client import CONFIG_MAPS, PODS, KubeClient, KubeError, ignore_status
from headrace_core.kube.objects import Object, dig

_MAX_LINE_BYTES = 1000
_LOST_AFTER_S = 60  # a pod on a dead node never finishes stopping
_TRY_ANYWAY_S = 600  # the count of free GPUs knows nothing of nodes that could be added
_LOG_RETENTION_S = 3  # before cleanPodPolicy All removes them


async def observed_state(api: KubeClient, snapshot: JobSnapshot) -> JobState:
    """Returns the state that follows from the job's pods, and writes nothing."""
    record, now_s = snapshot.record, time.time()
    before = record.state
    if before.finished or before.stopped:
        return before
    state = next_state(before, record.policy, await rank_statuses(api, snapshot, now_s), now_s)
    pod = snapshot.current(snapshot.pods).get(state.failed_rank)
    if pod and state.phase in ("Failed", "Restarting"):
        return replace(state, last_lines=await _last_lines(api, pod))
    return state


async def reconcile_job(
    api: KubeClient, snapshot: JobSnapshot, capacity: CapacityCache
) -> tuple[JobState, bool]:
    """Makes one pass. Returns the state, and whether the job is finished and cleaned up."""
    state = await observed_state(api, snapshot)
    if may_resume(state, time.time()) and await _can_start(snapshot, capacity):
        state = resumed(state)
    if state != snapshot.record.state:
        try:
            snapshot = await save_state(api, snapshot, state)
        except KubeError as error:
            if error.status != 409:
                raise
            return snapshot.record.state, False
    if state.finished:
        return state, await _clean_up(api, snapshot)
    await _replace_old_jobs(api, snapshot)
    if not state.stopped:
        for job in snapshot.current(snapshot.jobs).values():
            await _set_suspended(api, job, False)
    return state, False


async def save_state(api: KubeClient, snapshot: JobSnapshot, state: JobState) -> JobSnapshot:
    """Writes the record. Raises a `KubeError` of 409 if it has changed since the snapshot."""
    record = snapshot.record._replace(state=state)
    body = snapshot.config_map | {"data": record.data()}
    saved = await api.request("PUT", CONFIG_MAPS.path_of(body), body)
    return snapshot._replace(config_map=saved, record=record)


async def _replace_old_jobs(api: KubeClient, snapshot: JobSnapshot) -> None:
    """Replaces the Jobs of earlier attempts with suspended copies.

    The copy is created first, so that a rank's template is never only in our memory.
    """
    attempt = snapshot.record.state.attempt
    copied = {rank_of(job) for job in snapshot.jobs if attempt_of(job) >= attempt}
    old = [job for job in snapshot.jobs if attempt_of(job) < attempt]
    for job in old:  # their GPUs are freed even if a quota should refuse the copies
        await _set_suspended(api, job, True)
    for job in old:
        if rank_of(job) not in copied:
            with ignore_status(409):
                await api.request("POST", JOBS.path(snapshot.namespace), next_attempt(job, attempt))
        await api.delete(JOBS.path_of(job))


async def _can_start(snapshot: JobSnapshot, capacity: CapacityCache) -> bool:
    """Returns whether the last attempt's pods have gone, and the gang is likely to fit."""
    state, now_s = snapshot.record.state, time.time()
    for item in [*snapshot.jobs, *snapshot.pods]:
        if (
            attempt_of(item) < state.attempt
            and pod_status.past_grace_period_s(item, now_s) < _LOST_AFTER_S
        ):
            return False
    specs = [job["spec"]["template"]["spec"] for job in snapshot.current(snapshot.jobs).values()]
    for_nodes = snapshot.record.policy.waits_for_nodes or not could_hold_some_gpus(specs)
    if for_nodes and now_s - state.resume_s > _TRY_ANYWAY_S:
        return True
    with ignore_status(403):  # then only trying can tell
        nodes, pods = await capacity.read(waited_s=now_s - state.resume_s)
        return should_start(specs, nodes, pods, for_nodes=for_nodes)
    return True


async def _clean_up(api: KubeClient, snapshot: JobSnapshot) -> bool:
    """Applies a finished job's `cleanPodPolicy`, and returns whether that is done."""
    state, clean = snapshot.record.state, snapshot.record.policy.clean
    pods = snapshot.current(snapshot.pods)
    # The ranks of a failed gang would only wait for the lost one, whatever the policy.
    if state.phase == "Failed" or clean != "None":
        for rank, job in snapshot.current(snapshot.jobs).items():
            if not _has_exited(pods.get(rank, {})):
                await _set_suspended(api, job, True)
    if clean != "All":
        return True
    if time.time() - (state.ended_s or 0) < _LOG_RETENTION_S:
        return False
    for job in snapshot.jobs:
        await api.delete(JOBS.path_of(job))
    return True


def _has_exited(pod: Object) -> bool:
    """Returns whether a pod has ended, or is about to be marked so.

    The phase lags the exit of a pod's only container, and suspending it then would lose its log.
    """
    single_container = len(dig(pod, "spec", "containers") or []) == 1
    return pod_status.has_ended(pod) or (
        single_container and bool(dig(main_container_status(pod), "state", "terminated"))
    )


async def _set_suspended(api: KubeClient, job: Object, suspended: bool) -> None:
    if job["spec"].get("suspend", False) != suspended:
        with ignore_status(404):
            await api.patch(JOBS.path_of(job), {"spec": {"suspend": suspended}})


async def _last_lines(api: KubeClient, pod: Object) -> tuple[str, ...]:
    query = {
        "container": dig(main_container_status(pod), "name") or "",
        "tailLines": str(LAST_LINES),
    }
    with suppress(KubeError):  # its node may be what failed
        lines = [line async for line in api.lines(f"{PODS.path_of(pod)}/log", **query)]
        return tuple(line[-_MAX_LINE_BYTES:].decode(errors="replace") for line in lines)
    return ()
