"""Takes one job a step along its course.

The controller and a waiting `headrace job run` both do this, and need no election: a decision is
written to the record only if nobody else has written, and every act follows from the record.
"""

import time
from contextlib import suppress
from dataclasses import replace

from headrace.training.kubernetes.capacity import Census, worth_starting
from headrace.training.kubernetes.observe import (
    JOBS,
    Found,
    attempt_of,
    deciding_container,
    rank_of,
    see_ranks,
)
from headrace.training.lifecycle import LAST_LINES, State, may_resume, next_state, resumed
from headrace.training.render import next_attempt
from headrace_core.kube import pods as pod_facts
from headrace_core.kube.client import CONFIG_MAPS, PODS, Api, KubeError, unless_status
from headrace_core.kube.objects import Object, dig

_LONGEST_LINE = 1000
_LOST_AFTER_S = 60  # a pod on a dead node never finishes stopping
_TRY_ANYWAY_S = 600  # the count of free GPUs knows nothing of nodes that could be added
_READ_LOGS_S = 3  # before cleanPodPolicy All removes them


async def decide(api: Api, found: Found) -> State:
    """Changes nothing."""
    record, now_s = found.record, time.time()
    before = record.state
    if before.finished or before.stopped:
        return before
    state = next_state(before, record.policy, await see_ranks(api, found, now_s), now_s)
    pod = found.current(found.pods).get(state.failed_rank)
    if pod and state.phase in ("Failed", "Restarting"):
        return replace(state, last_lines=await _last_lines(api, pod))
    return state


async def steer(api: Api, found: Found, census: Census) -> tuple[State, bool]:
    """Its state, and whether nothing is left to do but to remove it when its time is up."""
    state = await decide(api, found)
    if may_resume(state, time.time()) and await _can_start(found, census):
        state = resumed(state)
    if state != found.record.state:
        try:
            found = await save(api, found, state)
        except KubeError as error:
            if error.status != 409:
                raise
            return found.record.state, False
    if state.finished:
        return state, await _clean_up(api, found)
    await _replace_old_jobs(api, found)
    if not state.stopped:
        for job in found.current(found.jobs).values():
            await _set_suspended(api, job, False)
    return state, False


async def save(api: Api, found: Found, state: State) -> Found:
    """Raises a `KubeError` of 409 if the record has changed since it was found."""
    record = found.record._replace(state=state)
    body = found.config_map | {"data": record.data()}
    saved = await api.request("PUT", CONFIG_MAPS.path_of(body), body)
    return found._replace(config_map=saved, record=record)


async def _replace_old_jobs(api: Api, found: Found) -> None:
    """The copy comes first, so that a rank's template is never only in our memory."""
    attempt = found.record.state.attempt
    copied = {rank_of(job) for job in found.jobs if attempt_of(job) >= attempt}
    old = [job for job in found.jobs if attempt_of(job) < attempt]
    for job in old:  # their GPUs are freed even if a quota should refuse the copies
        await _set_suspended(api, job, True)
    for job in old:
        if rank_of(job) not in copied:
            with unless_status(409):
                await api.request("POST", JOBS.path(found.namespace), next_attempt(job, attempt))
        await api.delete(JOBS.path_of(job))


async def _can_start(found: Found, census: Census) -> bool:
    state, now_s = found.record.state, time.time()
    for item in [*found.jobs, *found.pods]:
        if attempt_of(item) < state.attempt and pod_facts.overstay_s(item, now_s) < _LOST_AFTER_S:
            return False
    if now_s - state.resume_s > _TRY_ANYWAY_S:
        return True
    specs = [job["spec"]["template"]["spec"] for job in found.current(found.jobs).values()]
    with unless_status(403):  # then only trying can tell
        return worth_starting(specs, *await census.read())
    return True


async def _clean_up(api: Api, found: Found) -> bool:
    state, clean = found.record.state, found.record.policy.clean
    pods = found.current(found.pods)
    # The ranks of a failed gang would only wait for the lost one, whatever the policy.
    if state.phase == "Failed" or clean != "None":
        for rank, job in found.current(found.jobs).items():
            if not _is_over(pods.get(rank, {})):
                await _set_suspended(api, job, True)
    if clean != "All":
        return True
    if time.time() - (state.ended_s or 0) < _READ_LOGS_S:
        return False
    for job in found.jobs:
        await api.delete(JOBS.path_of(job))
    return True


def _is_over(pod: Object) -> bool:
    """A pod is marked so a moment after its only container ends, and stopping it loses its log."""
    alone = len(dig(pod, "spec", "containers") or []) == 1
    return pod_facts.has_ended(pod) or (
        alone and bool(dig(deciding_container(pod), "state", "terminated"))
    )


async def _set_suspended(api: Api, job: Object, suspended: bool) -> None:
    if job["spec"].get("suspend", False) != suspended:
        with unless_status(404):
            await api.patch(JOBS.path_of(job), {"spec": {"suspend": suspended}})


async def _last_lines(api: Api, pod: Object) -> tuple[str, ...]:
    query = {"container": dig(deciding_container(pod), "name") or "", "tailLines": str(LAST_LINES)}
    with suppress(KubeError):  # its node may be what failed
        lines = [line async for line in api.lines(f"{PODS.path_of(pod)}/log", **query)]
        return tuple(line[-_LONGEST_LINE:].decode(errors="replace") for line in lines)
    return ()
