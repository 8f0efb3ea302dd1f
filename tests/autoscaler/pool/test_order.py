"""Who gives way to whom, case by case."""

import itertools
import statistics

import pytest

from autoscaler.pool import config
from autoscaler.pool.allocate import allocate
from autoscaler.pool.model import Cause, Holder, Inventory, Need, Nomination, ReplicaShape
from tests.autoscaler.pool.world import DRAIN_S, START_S, Service, World

MIN_AGE_S = config.MIN_AGE_STARTS * START_S
TURN_S = config.TURN_STARTS * START_S
HAND_OVER_S = DRAIN_S + 2
HIGH = {"priority": 9}


def victims(world):
    return [(key, preemption.cause) for _, key, preemption in world.preemptions]


def idle(world, *keys):
    for key in keys:
        world.services[key].needed = 0
        world.run(1)


def need(name, needed, holds=(), kept=0, minimum=0, gpus=1, nodes=("n",), **shape):
    """Returns a need of namespace `a` with an old replica on each node in `holds`."""
    holders = tuple(Holder(f"{name}-{i}", ((n, gpus),), -1000) for i, n in enumerate(holds))
    shape = ReplicaShape(gpus, frozenset(nodes), **shape)
    return Need(f"a/{name}", "", "a", shape, minimum, needed, max(kept, needed), holders, START_S)


def test_the_longest_idle_gives_way_and_is_not_started_again():
    world = World(3, Service("a/x"), Service("a/y"), Service("a/z")).run(1)
    idle(world, "a/y", "a/x")
    new = world.add("b/new")
    assert world.run(HAND_OVER_S).counts() == {"a/x": 1, "a/y": 0, "a/z": 1, "b/new": 1}
    assert victims(world) == [("a/y", Cause.KEPT)]
    new.needed = new.kept = 0
    assert world.run(HAND_OVER_S).counts()["a/y"] == 0


def test_a_high_priority_takes_an_idle_replica_and_has_no_pod_until_that_has_gone():
    world = World(2, Service("a/idle"), Service("a/busy")).run(1)
    idle(world, "a/idle")
    world.add("b/high", shape=HIGH)
    for _ in range(DRAIN_S):
        grant = world.run(1).grant("b/high")
        assert (grant.replicas, grant.waiting, grant.pending) == (0, 1, 0)
    assert world.pool.grants["b/high"].waits_for == ("a/idle",)
    assert world.run(1).counts() == {"a/idle": 0, "a/busy": 1, "b/high": 1}


def test_a_lower_priority_gives_way_down_to_its_minimum_and_kubernetes_gets_no_pod_to_evict_for():
    world = World(3, Service("a/low", needed=3, minimum=1)).run(1)
    world.add("b/high", needed=3, shape=HIGH)
    assert world.run(HAND_OVER_S).counts() == {"a/low": 1, "b/high": 2}
    assert (world.grant("b/high").pending, world.grant("a/low").pending) == (0, 2)
    assert "held by a/low (1)" in world.pool.grants["b/high"].wait_reason


def test_where_the_minimums_do_not_fit_kubernetes_decides():
    needs = [need("low", 1, "n", minimum=1), need("high", 2, minimum=1, **HIGH)]
    assert allocate(needs, Inventory({"n": 1}), 0)[1].pending == 1


def test_a_priority_that_never_preempts_takes_only_kept_replicas():
    world = World(2, Service("a/idle"), Service("a/busy")).run(MIN_AGE_S)
    idle(world, "a/idle")
    world.add("b/high", needed=2, shape=HIGH | {"preempts": False})
    assert world.run(100).counts() == {"a/idle": 0, "a/busy": 1, "b/high": 1}


def test_kept_replicas_go_before_jobs_and_jobs_before_needed_replicas():
    inventory = Inventory({"n": 2}, preemptible={"n": 1})
    others = [need("idle", 0, "n", kept=1), need("low", 1, "n")]
    for wanted, preempted, starts in ((1, [1, 0], 0), (2, [1, 0], 1), (3, [1, 1], 1)):
        *grants, high = allocate([*others, need("high", wanted, **HIGH)], inventory, 0)
        assert [len(grant.preemptions) for grant in grants] == preempted
        assert (high.replicas, high.pending) == (starts, 0)


def test_namespaces_end_up_even_but_a_new_replica_first_runs_for_a_while():
    world = World(8, Service("a/x", needed=20)).run(1)
    world.add("b/y", needed=3)
    world.add("c/z", needed=20)
    assert world.run(MIN_AGE_S - 1).counts() == {"a/x": 8, "b/y": 0, "c/z": 0}
    assert sorted(world.run(3 * HAND_OVER_S).counts().values()) == [2, 3, 3]
    assert victims(world) == [("a/x", Cause.NAMESPACE)] * 5


def test_within_a_namespace_first_replicas_come_first_and_then_even_shares():
    world = World(7, Service("a/large", needed=8)).run(MIN_AGE_S + 1)
    world.add("a/middle", needed=4)
    world.add("a/small", needed=1)
    assert world.run(100).counts() == {"a/large": 4, "a/middle": 2, "a/small": 1}


def test_gpus_of_another_kind_do_not_count_against_a_namespace():
    small, large = {"nodes": frozenset({"t4"})}, {"nodes": frozenset({"h100"})}
    services = Service("a/t4", needed=8, shape=small), Service("b/h100", needed=4, shape=large)
    world = World({"t4": 8, "h100": 4}, *services).run(MIN_AGE_S + 1)
    world.add("a/h100", needed=4, shape=large)
    assert world.run(HAND_OVER_S).counts() == {"a/t4": 8, "b/h100": 2, "a/h100": 2}


def test_nobody_gives_way_where_that_makes_no_room():
    inventory, both = Inventory({"m": 2, "n": 2}), ("m", "n")
    spread = [
        need("idle", 0, both, kept=2, nodes=both),
        need("fixed", 2, both, minimum=2, nodes=both),
    ]
    for waiter in (
        need("large", 1, gpus=2, nodes=both),
        need("elsewhere", 1, nodes=("other",)),
        need("refused", 1, nodes=both, unusable=frozenset(both)),
        need("gang", 1, pods=3, nodes=both),
    ):
        *others, grant = allocate([*spread, waiter], inventory, 0)
        assert not any(other.preemptions for other in others)
        assert grant.pending == 1  # for a cluster autoscaler


def test_one_large_victim_spares_the_small_ones_and_serves_several_waiters():
    needs = [need("small", 0, "n", kept=1), need("large", 0, "n", kept=1, gpus=4)]
    small, large, *waiters = allocate(
        [*needs, need("x", 1, gpus=2), need("y", 2)], Inventory({"n": 5}), 0
    )
    assert (len(small.preemptions), len(large.preemptions)) == (0, 1)
    assert [len(waiter.nominations) for waiter in waiters] == [1, 2]


def test_only_kept_replicas_give_way_where_another_pod_would_be_scheduled_first():
    waiter = need("high", 2, contested=frozenset("n"), **HIGH)
    needs = [need("idle", 0, "n", kept=1), need("low", 1, "n"), waiter]
    grants = allocate(needs, Inventory({"n": 2}), 0)
    assert [len(grant.preemptions) for grant in grants] == [1, 0, 0]


def test_a_full_quota_is_freed_within_it_though_other_gpus_are_idle():
    quota = {"quotas": ("q",)}
    services = Service("b/idle"), Service("a/idle", shape=quota)
    world = World(3, *services, quotas={"q": 1}).run(1)
    idle(world, "b/idle", "a/idle")
    world.add("a/new", needed=2, shape=quota)
    assert world.run(HAND_OVER_S).counts() == {"b/idle": 1, "a/idle": 0, "a/new": 1}
    assert world.grant("a/new").pending == 0
    assert "ResourceQuota" in world.pool.grants["a/new"].wait_reason


def test_freed_gpus_go_to_whom_they_were_freed_for_and_no_other_pod_is_pending_meanwhile():
    world = World(4, Service("a/x", needed=2), Service("b/y", needed=2)).run(MIN_AGE_S + 1)
    world.services["b/y"].needed = 3
    assert world.run(1).grant("b/y").pending == 1
    world.add("a/first")
    world.run(1)
    assert [world.grant(key).pending for key in ("a/x", "b/y", "a/first")] == [0, 0, 1]
    assert world.run(HAND_OVER_S).counts() == {"a/x": 1, "b/y": 2, "a/first": 1}
    assert [world.grant(key).pending for key in ("a/x", "b/y")] == [1, 1]


def test_a_small_pod_is_held_back_while_the_scheduler_could_put_it_in_a_large_ones_place():
    both = ("m", "n")
    large = need("large", 1, gpus=2, nodes=both)._replace(nominations=(Nomination(("n",), ("v",)),))
    grants = allocate([need("small", 1, nodes=both), large], Inventory({"m": 1, "n": 2}), 0)
    assert [grant.replicas for grant in grants] == [0, 1]


def test_small_replicas_that_come_and_go_do_not_keep_a_large_one_out():
    world = World(4, *(Service(f"a/s{number}", needed=number < 3) for number in range(6))).run(1)
    world.add("a/large", gpus=4)
    for second in range(3 * config.TURN_STARTS * START_S):
        if world.run(1).counts()["a/large"]:
            return
        for number in range(6):
            world.services[f"a/s{number}"].needed = int((number - second // 5) % 6 < 3)
    raise AssertionError("it never ran")


def test_a_namespace_of_many_minimums_gets_its_share_and_no_turns_beyond_it():
    world = World(4, Service("b/honest", needed=4)).run(1)
    for number in range(8):
        world.add(f"a/s{number}", minimum=1)
    world.run(10 * TURN_S)
    assert (world.held_by("a"), world.held_by("b")) == (2, 2)


@pytest.mark.parametrize("sizes", [[3], [4], [4, 4, 4], [1, 4], [1, 1, 4, 4], [3, 3]])
def test_a_namespace_gains_little_by_the_turns_of_large_replicas(sizes):
    world = World(4, Service("b/small", needed=4)).run(1)
    for number, gpus in enumerate(sizes):
        world.add(f"a/s{number}", gpus=gpus)
    held = [world.run(1).held_by("a") for _ in range(15 * TURN_S)]
    assert max(held) >= max(sizes)
    assert statistics.mean(held) <= 2 * (1 + config.TURN_GAIN)


@pytest.mark.parametrize("causes", list(itertools.combinations(["kept", "job", "low", "turn"], 2)))
def test_a_gang_gets_nodes_that_are_freed_for_different_causes(causes):
    holders = {
        "kept": need("kept", 0, ["kept"], kept=1, nodes=causes),
        "low": need("low", 1, ["low"], nodes=causes),
        "turn": need("turn", 1, ["turn"], nodes=causes, **HIGH),
    }
    gpus = {node: int(node != "job") for node in causes}
    inventory = Inventory(gpus, preemptible={"job": 1})
    needs = [holders[cause] for cause in causes if cause != "job"]
    gang = need("gang", 1, pods=2, nodes=causes, **HIGH)
    *others, grant = allocate([*needs, gang], inventory, START_S)
    assert [sorted(nomination.nodes) for nomination in grant.nominations] == [sorted(causes)]
    assert all(other.preemptions for other in others)


def test_kept_replicas_leave_a_crowded_node_one_at_a_time():
    node = frozenset("n")
    waiter = need("waiter", 1, unusable=node, crowded=node)
    idle, busy, inventory = need("idle", 0, "nn", kept=2), need("busy", 1, "n"), Inventory({"n": 8})
    grants = allocate([idle, busy, waiter], inventory, 0)
    assert [len(grant.preemptions) for grant in grants] == [1, 0, 0]
    idle = idle._replace(holders=(idle.holders[0]._replace(draining=True), idle.holders[1]))
    grants = allocate([idle, busy, waiter], inventory, 0)
    assert not any(grant.preemptions for grant in grants)
    assert grants[0].replicas == 1  # the one that is leaving is not replaced


def test_a_search_that_failed_is_not_repeated_for_each_quota():
    class CountedNodes(frozenset):
        walks = 0

        def __and__(self, other):
            CountedNodes.walks += 1
            return frozenset(self) & other

    def walks(services):
        CountedNodes.walks, nodes = 0, CountedNodes("n")
        needs = [need(f"s{number}", 1) for number in range(services)]
        needs = [n._replace(shape=ReplicaShape(1, nodes, quotas=(n.service,))) for n in needs]
        allocate(needs, Inventory({"n": 0} | {n.service: 8 for n in needs}), START_S)
        return CountedNodes.walks

    assert walks(50) == walks(5) > 0


def test_a_full_quota_does_not_stop_the_search_of_a_waiter_under_another():
    needs = [need("idle", 0, "n", kept=1), need("x", 1, quotas=("x",)), need("y", 1, quotas=("y",))]
    _, x, y = allocate(needs, Inventory({"n": 1, "x": 0, "y": 1}), 0)
    assert (x.over_quota, len(y.nominations)) == (True, 1)


def test_a_high_priority_says_why_it_has_no_pending_pod():
    world = World(1, Service("a/low", minimum=1)).run(1)
    world.add("b/high", shape=HIGH)
    assert world.run(1).grant("b/high").pending == 0
    assert "No pod is left Pending" in world.pool.grants["b/high"].wait_reason


def test_a_replica_below_the_jobs_priority_neither_evicts_them_nor_shields_them():
    inventory = Inventory({"n": 1}, preemptible={"n": 1}, job_priority=-10)
    lowest = need("lowest", 1, priority=-1000)
    low, last, high = allocate([need("low", 1, "n"), lowest, need("high", 1, **HIGH)], inventory, 0)
    assert (low.preemptions, last.replicas, high.replicas) == ((), 0, 1)
    assert allocate([need("low", 1, "n"), lowest], inventory, 0)[1].replicas == 0


def test_gpus_that_their_nominee_leaves_unused_go_to_the_next():
    world = World(1, Service("a/never", starts=False)).run(1)
    world.add("b/next")
    assert world.run(config.NOMINATION_S - 2).counts()["b/next"] == 0
    assert world.run(4).counts()["b/next"] == 1


def test_a_nomination_ends_when_its_victim_is_stuck():
    both = ("m", "n")
    waiter = need("waiter", 1, nodes=both)._replace(nominations=(Nomination(("m",), ("a/v",)),))
    for stuck, node in ((False, "m"), (True, "n")):
        victim = need("v", 0, nodes=both)
        victim = victim._replace(holders=(Holder("v", (("m", 1),), 0, True, stuck),))
        needs = [victim, need("idle", 0, "n", kept=1, nodes=both), waiter]
        grant = allocate(needs, Inventory({"m": 1, "n": 1}), 0)[2]
        assert [nomination.nodes for nomination in grant.nominations] == [(node,)]


def test_a_new_replica_is_not_spared_for_a_higher_priority_or_an_earlier_large_waiter():
    young = need("young", 1)._replace(holders=(Holder("young", (("n", 1),), 0),), asked_s=0)
    for waiter, causes in (
        (need("high", 1, gpus=2, **HIGH), [Cause.PRIORITY]),
        (need("large", 1, gpus=2)._replace(asked_s=-100), [Cause.TURN]),
        (need("large", 1, gpus=2)._replace(asked_s=1), []),
    ):
        grant = allocate([young, waiter], Inventory({"n": 2}), MIN_AGE_S - 1)[0]
        assert [preemption.cause for preemption in grant.preemptions] == causes
