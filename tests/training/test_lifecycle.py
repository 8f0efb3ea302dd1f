from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace.training.job import JobPolicy, Role
from headrace.training.lifecycle import JobState, RankStatus, may_resume, next_state, resumed
from headrace.training.record import JobRecord

MASTER, WORKER = Role("master-0", "lead", "OnFailure"), Role("worker-0", "peer", "OnFailure")
HELPER = Role("worker-0", "helper", "Never")


def step(*ranks, now_s=0, state=None, **policy):
    return next_state(state or JobState(began_s=0), JobPolicy(**policy), ranks, now_s)


def ended(role, code=0, at_s=0):
    return RankStatus(role, "ended", at_s, code)


def test_it_runs_once_every_rank_does():
    assert step(RankStatus(MASTER, "running"), RankStatus(WORKER, "starting")).phase == "Created"
    assert step(RankStatus(MASTER, "running"), RankStatus(WORKER, "running")).phase == "Running"


def test_a_master_s_success_waits_a_while_for_its_peers_and_never_for_helpers():
    assert step(ended(MASTER), RankStatus(HELPER, "running")).phase == "Succeeded"
    assert step(ended(MASTER), ended(HELPER, 1, at_s=1)).phase == "Succeeded"
    assert not step(ended(MASTER), RankStatus(WORKER, "running"), now_s=19).finished
    assert step(ended(MASTER), RankStatus(WORKER, "running"), now_s=20).phase == "Succeeded"
    assert step(ended(MASTER), ended(WORKER, 4), max_retries=0).exit_code == 4


def test_the_first_failure_is_the_cause():
    state = step(ended(MASTER, 1, at_s=5), ended(WORKER, 9, at_s=3), max_retries=0)
    assert (state.phase, state.exit_code, state.failed_rank) == ("Failed", 9, "worker-0")
    assert step(ended(MASTER, 1), ended(WORKER, 137)).failed_rank == "worker-0"


@pytest.mark.parametrize(
    ("restart", "code", "phase"),
    [
        ("Never", 137, "Failed"),
        ("OnFailure", 1, "Restarting"),
        ("ExitCode", 127, "Failed"),
        ("ExitCode", 128, "Restarting"),
    ],
)
def test_restart_policies(restart, code, phase):
    assert step(ended(MASTER._replace(restart=restart), code)).phase == phase


def test_retries_back_off_and_run_out():
    state, waits_s = JobState(), []
    while not (state := step(ended(MASTER, 2), state=resumed(state))).finished:
        assert not may_resume(state, 0)
        waits_s.append(state.resume_s)
    assert (waits_s, state.retries, state.exit_code) == ([1, 2, 4], 3, 2)


def test_a_preemption_costs_no_retry_though_the_others_crash():
    never = MASTER._replace(restart="Never")
    state = step(
        ended(never, 1), RankStatus(WORKER, "preempted", cause="was preempted"), max_retries=0
    )
    assert (state.phase, state.retries, state.attempt) == ("Suspended", 0, 1)
    assert may_resume(state, 60)
    assert not may_resume(replace(state, suspended_by_user=True), 60)


def test_a_part_of_a_gang_does_not_hold_its_gpus_for_ever():
    waiting = RankStatus(WORKER, "unscheduled", cause="no free GPUs")
    assert (
        step(RankStatus(MASTER, "running", 100), waiting, now_s=399).message
        == "worker-0: no free GPUs"
    )
    gave_back = step(RankStatus(MASTER, "running", 100), waiting, now_s=400)
    assert (gave_back.phase, gave_back.resume_s) == ("Suspended", 700)
    assert step(waiting._replace(role=MASTER), waiting, now_s=10**6).phase == "Created"
    timed_out_waiting = step(ended(MASTER, 1), waiting)
    assert (timed_out_waiting.phase, timed_out_waiting.retries) == ("Suspended", 0)


def test_the_deadline_fails_only_what_has_not_succeeded():
    assert step(RankStatus(MASTER, "running"), now_s=60, deadline_s=60).phase == "Failed"
    assert step(ended(MASTER), now_s=60, deadline_s=60).phase == "Succeeded"


stages = st.sampled_from(["unscheduled", "starting", "running", "ended", "preempted"])
rank_states = st.tuples(stages, st.sampled_from([0, 1, 137]), st.sampled_from(["", "no room"]))


@given(st.lists(st.tuples(rank_states, rank_states), max_size=20), st.integers(0, 3))
def test_whatever_happens_retries_are_bounded_and_the_record_reads_back(steps, max_retries):
    state, policy = JobState(), JobPolicy(max_retries=max_retries)
    for number, pair in enumerate(steps):
        ranks = [
            RankStatus(role, stage, 0, code if stage == "ended" else 0, cause)
            for role, (stage, code, cause) in zip((MASTER, WORKER), pair, strict=True)
        ]
        before, state = state, next_state(resumed(state), policy, ranks, number * 100.0)
        assert before.retries <= state.retries <= min(max_retries, state.attempt)
        assert state.attempt == before.attempt + state.stopped
        assert state.phase != "Succeeded" or not any(rank.exit_code for rank in ranks)
        record = JobRecord("PyTorchJob", (MASTER, WORKER), policy, state)
        assert JobRecord.from_object({"data": record.data()}) == record
        if state.finished:
            break


def test_a_gang_that_finds_only_some_of_its_gpus_soon_gives_them_back():
    waiting = RankStatus(WORKER, "unscheduled", cause="no free GPUs", lacks_gpus=True)
    holding = RankStatus(MASTER, "running", has_gpus=True)
    assert step(holding, waiting, now_s=10).phase == "Suspended"
    assert step(holding, waiting, now_s=10, waits_for_nodes=True).phase == "Created"
    assert step(RankStatus(MASTER, "running"), waiting, now_s=10).phase == "Created"
