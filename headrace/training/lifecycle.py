"""Decides when a job has succeeded or failed, and when its gang must restart or be suspended."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from headrace.training.job import JobPolicy, Role
from headrace_core.backoff import Backoff

Phase = Literal["Created", "Running", "Restarting", "Suspended", "Succeeded", "Failed"]
LAST_LINES = 20
SUSPENDED_BY_USER = "it was suspended; `headrace job resume` starts it"
WAITS_FOR_GPUS = "it waits for free GPUs"
_STRAGGLER_S = 20  # how long a worker may run on after the master, as after the last barrier
_RETRY = Backoff(first_s=1, max_s=60)
_PREEMPTION_WAIT_S = 5  # lets the preemptor's other pods be scheduled before the gang resumes
# A gang that finds only some of its GPUs, as when two start at once, holds them for this long and
# then pauses for that long.
_PARTLY_SCHEDULED_S = 10
_PARTLY_SCHEDULED_PAUSE_S = 30


@dataclass(frozen=True)
class JobState:
    """Where a job stands. A cluster stores it in the job's record."""

    phase: Phase = "Created"
    message: str = ""
    attempt: int = 0  # counts every start of the gang; `retries` only those after a failure
    retries: int = 0
    suspended_by_user: bool = False
    began_s: float | None = None
    resume_s: float = 0  # the earliest start of the next attempt
    ended_s: float | None = None
    exit_code: int | None = None
    failed_rank: str = ""
    last_lines: tuple[str, ...] = ()

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")

    @property
    def stopped(self) -> bool:
        """Returns whether the job is between two attempts, and so should have no pods."""
        return self.phase in ("Restarting", "Suspended")


class RankStatus(NamedTuple):
    """The state of one rank of the current attempt."""

    role: Role
    stage: Literal["unscheduled", "starting", "running", "ended", "preempted"]
    since_s: float = 0
    exit_code: int = 0
    cause: str = ""  # why it ended, or why it cannot start
    lacks_gpus: bool = False  # that is why it is unscheduled
    has_gpus: bool = False  # its pod asks for some


def next_state(
    state: JobState, policy: JobPolicy, ranks: Sequence[RankStatus], now_s: float
) -> JobState:
    """Returns the state that follows from the ranks of a gang that has been started."""
    began_s = now_s if state.began_s is None else state.began_s
    state = replace(state, began_s=began_s)
    # A cluster times ends to the second. A rank that has only lost a peer most often exits with 1.
    failed = sorted((r for r in ranks if r.exit_code), key=lambda r: (r.since_s, r.exit_code == 1))
    unfinished = [r for r in ranks if r.stage != "ended" or r.exit_code]
    if not any(rank.role.part == "lead" for rank in unfinished):
        failed = [rank for rank in failed if rank.role.part == "peer"]
        leads_ended_s = max(rank.since_s for rank in ranks if rank.role.part == "lead")
        peers = [rank.role.name for rank in unfinished if rank.role.part == "peer"]
        if not failed and (not peers or now_s - leads_ended_s >= _STRAGGLER_S):
            message = f"{', '.join(peers)} did not end with the master" if peers else ""
            return _ended(replace(state, failed_rank="", last_lines=()), 0, message, now_s)
        if not failed:
            return state
    if policy.deadline_s and now_s - began_s >= policy.deadline_s:
        message = f"it ran past its deadline of {policy.deadline_s} s"
        return _ended(replace(state, failed_rank="", last_lines=()), 1, message, now_s)
    if state.suspended_by_user:
        return _suspended(state, SUSPENDED_BY_USER, now_s)
    # The other ranks crash when one is preempted, so this is checked before failures.
    if preempted := next((rank for rank in ranks if rank.stage == "preempted"), None):
        message = (
            f"{preempted.role.name} {preempted.cause}, so the gang gave way until all of it fits"
        )
        return _suspended(state, message, now_s + _PREEMPTION_WAIT_S)

    blocked = next((r for r in ranks if r.cause and r.stage in ("unscheduled", "starting")), None)
    holds_gpus = any(rank.stage in ("starting", "running") for rank in ranks)
    wait_s = pause_s = policy.node_wait_s
    if not policy.waits_for_nodes and any(rank.lacks_gpus for rank in ranks):
        holds_gpus = any(rank.stage in ("starting", "running") and rank.has_gpus for rank in ranks)
        wait_s, pause_s = _PARTLY_SCHEDULED_S, _PARTLY_SCHEDULED_PAUSE_S
    overdue = now_s - max(rank.since_s for rank in ranks) >= wait_s
    if blocked and ((holds_gpus and overdue) or (failed and blocked.stage == "unscheduled")):
        message = f"it could not start all its ranks, and gave its GPUs back; {blocked.cause}"
        return _suspended(state, message, now_s + pause_s)
    if failed:
        return _after_failure(state, policy, failed[0], now_s)
    all_started = all(rank.stage in ("running", "ended") for rank in ranks)
    message = f"{blocked.role.name}: {blocked.cause}" if blocked else ""
    return replace(state, phase="Running" if all_started else "Created", message=message)


def may_resume(state: JobState, now_s: float) -> bool:
    """Returns whether a stopped job's back-off is over, and its user has not suspended it."""
    return state.stopped and not state.suspended_by_user and now_s >= state.resume_s


def with_user_suspension(state: JobState, suspended_by_user: bool) -> JobState:
    """Returns the state after `job suspend` or `job resume`."""
    if not state.stopped:
        return replace(state, suspended_by_user=suspended_by_user)
    message = SUSPENDED_BY_USER if suspended_by_user else WAITS_FOR_GPUS
    return replace(
        state, suspended_by_user=suspended_by_user, phase="Suspended", message=message, began_s=None
    )


def resumed(state: JobState) -> JobState:
    """Returns the state in which the next attempt begins."""
    return replace(state, phase="Created", message="")


def _after_failure(state: JobState, policy: JobPolicy, rank: RankStatus, now_s: float) -> JobState:
    """Applies the failed rank's restart policy: the job fails, or retries with back-off."""
    cause = f"{rank.role.name} {rank.cause or f'exited with {rank.exit_code}'}"
    state = replace(state, failed_rank=rank.role.name, last_lines=())
    restart = rank.role.restart
    if restart == "Never" or (restart == "ExitCode" and rank.exit_code < 128):
        return _ended(state, rank.exit_code, cause, now_s)
    if state.retries >= policy.max_retries:
        if policy.max_retries:
            cause += f", and its {policy.max_retries} retries are spent"
        return _ended(state, rank.exit_code, cause, now_s)
    return replace(
        state,
        phase="Restarting",
        message=f"{cause}; retry {state.retries + 1} of {policy.max_retries}",
        attempt=state.attempt + 1,
        retries=state.retries + 1,
        resume_s=now_s + _RETRY.delay_s(state.retries + 1),
    )


def _suspended(state: JobState, message: str, resume_s: float) -> JobState:
    """Ends the attempt at no cost in retries. As in Kubernetes, the deadline starts afresh."""
    changed = replace(state, phase="Suspended", message=message, began_s=None)
    return replace(changed, attempt=state.attempt + 1, resume_s=resume_s)


def _ended(state: JobState, exit_code: int, message: str, now_s: float) -> JobState:
    phase: Phase = "Failed" if exit_code else "Succeeded"
    return replace(state, phase=phase, message=message, exit_code=exit_code, ended_s=now_s)
