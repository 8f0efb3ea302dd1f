"""Who gives way to whom, case by case."""

from autoscaler.pool import config
from autoscaler.pool.allocate import allocate
from autoscaler.pool.model import Cause, Holder, Inventory, Need, Nomination, ReplicaShape
from tests.autoscaler.pool.world import DRAIN_S, START_S, Service, World

MIN_AGE_S = config.MIN_AGE_STARTS * START_S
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
