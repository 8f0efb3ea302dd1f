"""The course of a job: when its gang has succeeded, failed, must start again or must give way."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from headrace.training.job import JobPolicy, Role

Phase = Literal["Created", "Running", "Restarting", "Suspended", "Succeeded", "Failed"]
LAST_LINES = 20
HELD = "it is held; `headrace job resume` starts it"
_STRAGGLER_S = 20  # for a peer to follow its lead, as after the last barrier
_LONGEST_BACK_OFF_S = 60
_GIVE_WAY_S = 5  # for whatever took a rank's place to ask for the rest


@dataclass(frozen=True)
class JobState:
    phase: Phase = "Created"
    message: str = ""
    attempt: int = 0  # counts every start of the gang, and `retries` only those that it caused
    retries: int = 0
    held: bool = False  # by its user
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
        """Between two attempts."""
        return self.phase in ("Restarting", "Suspended")


class RankStatus(NamedTuple):
    """One rank of the current attempt. A `taken` one was stopped from outside."""

    role: Role
    stage: Literal["unplaced", "starting", "running", "ended", "taken"]
    since_s: float = 0
    exit_code: int = 0
    cause: str = ""  # of its end, or of a wait that something must give for


def next_state(
    state: JobState, policy: JobPolicy, ranks: Sequence[RankStatus], now_s: float
) -> JobState:
    """For a job whose gang has been started."""
    began_s = now_s if state.began_s is None else state.began_s
    state = replace(state, began_s=began_s)
    # A cluster times ends to the second. A rank that has only lost a peer most often exits with 1.
    failed = sorted((r for r in ranks if r.exit_code), key=lambda r: (r.since_s, r.exit_code == 1))
    unfinished = [r for r in ranks if r.stage != "ended" or r.exit_code]
    if not any(rank.role.part == "lead" for rank in unfinished):
        failed = [rank for rank in failed if rank.role.part == "peer"]
        led_s = max(rank.since_s for rank in ranks if rank.role.part == "lead")
        peers = [rank.role.name for rank in unfinished if rank.role.part == "peer"]
        if not failed and (not peers or now_s - led_s >= _STRAGGLER_S):
            message = f"{', '.join(peers)} did not end with the master" if peers else ""
            return _ended(replace(state, failed_rank="", last_lines=()), 0, message, now_s)
        if not failed:
            return state
    if policy.deadline_s and now_s - began_s >= policy.deadline_s:
        message = f"it ran past its deadline of {policy.deadline_s} s"
        return _ended(replace(state, failed_rank="", last_lines=()), 1, message, now_s)
    if state.held:
        return _suspended(state, HELD, now_s)
    # The others crash when one is taken away, and that is no fault of theirs.
    if taken := next((rank for rank in ranks if rank.stage == "taken"), None):
        message = f"{taken.role.name} {taken.cause}, so the gang gave way until all of it fits"
        return _suspended(state, message, now_s + _GIVE_WAY_S)

    blocked = next((r for r in ranks if r.cause and r.stage in ("unplaced", "starting")), None)
    holds_room = any(rank.stage in ("starting", "running") for rank in ranks)
    wait_s = policy.node_wait_s
    overdue = now_s - max(rank.since_s for rank in ranks) >= wait_s
    if blocked and ((holds_room and overdue) or (failed and blocked.stage == "unplaced")):
        message = f"it could not start whole, and gave its GPUs back; {blocked.cause}"
        return _suspended(state, message, now_s + wait_s)
    if failed:
        return _after_failure(state, policy, failed[0], now_s)
    whole = all(rank.stage in ("running", "ended") for rank in ranks)
    message = f"{blocked.role.name}: {blocked.cause}" if blocked else ""
    return replace(state, phase="Running" if whole else "Created", message=message)


def may_resume(state: JobState, now_s: float) -> bool:
    return state.stopped and not state.held and now_s >= state.resume_s


def with_hold(state: JobState, held: bool) -> JobState:
    if not state.stopped:
        return replace(state, held=held)
    message = HELD if held else "it waits for room"
    return replace(state, held=held, phase="Suspended", message=message, began_s=None)


def resumed(state: JobState) -> JobState:
    return replace(state, phase="Created", message="")


def _after_failure(state: JobState, policy: JobPolicy, rank: RankStatus, now_s: float) -> JobState:
    cause = f"{rank.role.name} {rank.cause or f'exited with {rank.exit_code}'}"
    state = replace(state, failed_rank=rank.role.name, last_lines=())
    restart = rank.role.restart
    if restart == "Never" or (restart == "ExitCode" and rank.exit_code < 128):
        return _ended(state, rank.exit_code, cause, now_s)
    if state.retries >= policy.max_retries:
        spent = f", and its {policy.max_retries} retries are spent" * bool(policy.max_retries)
        return _ended(state, rank.exit_code, cause + spent, now_s)
    return replace(
        state,
        phase="Restarting",
        message=f"{cause}; retry {state.retries + 1} of {policy.max_retries}",
        attempt=state.attempt + 1,
        retries=state.retries + 1,
        resume_s=now_s + min(2 ** min(state.retries, 10), _LONGEST_BACK_OFF_S),
    )


def _suspended(state: JobState, message: str, resume_s: float) -> JobState:
    """As in Kubernetes, the deadline starts afresh after a suspension."""
    changed = replace(state, phase="Suspended", message=message, began_s=None)
    return replace(changed, attempt=state.attempt + 1, resume_s=resume_s)


def _ended(state: JobState, exit_code: int, message: str, now_s: float) -> JobState:
    phase: Phase = "Failed" if exit_code else "Succeeded"
    return replace(state, phase=phase, message=message, exit_code=exit_code, ended_s=now_s)
