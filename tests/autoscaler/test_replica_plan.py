import pytest

from autoscaler.replica_plan import ReplicaInfo, plan_replicas
from manifests.spec import RolloutLimits
from serve.protocol import ReplicaStatus


def replica(replica_id, phase="ready", running=0, revision="new", start_s=1):
    return ReplicaInfo(
        replica_id, revision, "", ReplicaStatus(phase=phase, running=running), start_s
    )


def plan(replicas, wanted, free_slots=99):
    """Returns how many to start, the ids to drain, and whether the plan is blocked."""
    planned = plan_replicas(replicas, "new", wanted, free_slots)
    return planned.start, "".join(sorted(replica.id for replica in planned.drain)), planned.blocked


def test_the_busy_replica_stays():
    assert plan([replica("a"), replica("b", running=1), replica("c"), replica("d")], 1)[1] == "acd"


def test_starting_replicas_go_first_and_the_newest_of_them():
    replicas = [replica("a"), replica("b", "loading", start_s=90), replica("c", "pulling")]
    assert plan(replicas, 2) == (0, "c", False)
    assert plan(replicas, 1) == (0, "bc", False)


def test_a_draining_replica_is_not_capacity_but_still_holds_its_gpus():
    assert plan([replica("a", "draining")], 1) == (1, "", False)
    assert plan([replica("a", "draining")], 1, free_slots=0) == (0, "", False)


def test_old_replicas_drain_only_as_new_ones_become_ready():
    old = [replica("a", revision="old"), replica("b", revision="old", running=1)]
    assert plan(old, 2) == (2, "", False)
    assert plan([*old, replica("c", "loading"), replica("d", "loading")], 2) == (0, "", False)
    assert plan([*old, replica("c"), replica("d", "loading")], 2) == (0, "a", False)


def test_without_free_gpus_one_old_replica_is_drained_but_never_the_last():
    old = [replica("a", revision="old"), replica("b", revision="old", running=1)]
    assert plan(old, 2, free_slots=0) == (0, "a", False)
    assert plan([old[1], replica("c", "loading")], 2, free_slots=0) == (0, "", False)
    assert plan([old[1], replica("c")], 2, free_slots=0) == (0, "b", False)
    assert plan(old[:1], 1, free_slots=0) == (0, "", True)


@pytest.mark.parametrize(
    ("limits", "least_ready", "most_live"),
    [(("0", "1"), 4, 5), (("1", "0"), 3, 4), (("25%", "30%"), 3, 6), (("10%", "0"), 3, 4)],
)
def test_a_rollout_stays_within_its_limits_and_ends(limits, least_ready, most_live):
    def of(revision, phase, count):
        status = ReplicaStatus(phase=phase)
        return [ReplicaInfo(f"{revision}{n}", revision, "", status, 0) for n in range(count)]

    old, new, seen = 4, 0, []
    for _ in range(6):
        replicas = of("old", "ready", old) + of("new", "ready", new)
        planned = plan_replicas(replicas, "new", 4, 9, RolloutLimits(*limits))
        old -= len(planned.drain)
        seen.append((old + new, old + new + planned.start))
        new += planned.start
    assert (old, new) == (0, 4)
    assert (min(ready for ready, _ in seen), max(live for _, live in seen)) == (
        least_ready,
        most_live,
    )
