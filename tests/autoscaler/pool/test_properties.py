"""The allocator's promises, on random clusters. `World` checks that no GPU is granted twice."""

import random
from collections import Counter

import pytest

from autoscaler.pool import config
from autoscaler.pool.model import Cause
from tests.autoscaler.pool.world import DRAIN_S, START_S, World, random_world, shift_demand

pytestmark = pytest.mark.heavy

# CI takes a few seeds, and the slow suite many.
SEEDS = [pytest.param(seed, marks=[pytest.mark.slow] if seed >= 8 else []) for seed in range(200)]
TURN_S = config.TURN_STARTS * START_S


def fits(world, service, gpus_of):
    """Returns whether a replica fits once each service has freed `gpus_of(it, node)`."""
    shape = world.shape_of(service)
    used = world.used()

    def room(node):
        freed = sum(gpus_of(other, node) for other in world.services.values())
        return world.inventory.gpus[node] - used[node] + freed

    in_quota = all(room(quota) >= shape.size for quota in shape.quotas)
    return in_quota and sum(room(node) // shape.gpus for node in shape.nodes) >= shape.pods


def gpus_on(world, service, replicas, node):
    shape = world.shape_of(service)
    if node in shape.quotas:
        return len(replicas) * shape.size
    return sum(dict(replica.gpus).get(node, 0) for replica in replicas)


@pytest.mark.parametrize("seed", SEEDS)
def test_nobody_is_taken_under_its_minimum_or_before_its_start_has_paid(seed):
    world, rng = random_world(seed)
    born_s = {}
    for second in range(150):
        if second % 10 == 0:
            shift_demand(world, rng)
        before = world.counts()
        world.step()
        for key, service in world.services.items():
            assert len(service.live) >= min(before[key], service.minimum)
            for replica in service.replicas:
                born_s.setdefault(replica.id, world.now_s)
    for at_s, _, preemption in world.preemptions:
        if preemption.cause in (Cause.NAMESPACE, Cause.SHARE):
            assert at_s - born_s[preemption.replica] >= config.MIN_AGE_STARTS * START_S


@pytest.mark.parametrize("seed", SEEDS)
def test_nobody_waits_while_replicas_that_are_only_kept_hold_a_place(seed):
    world, rng = random_world(seed)

    def of_kept(other, node):
        return gpus_on(world, other, other.live[: max(0, len(other.live) - other.needed)], node)

    for _ in range(12):
        shift_demand(world, rng)
        world.run(3 * DRAIN_S)
        if any(grant.revisions[""].nominations for grant in world.pool.grants.values()):
            continue  # a hand-over is under way, and its GPUs only look free
        for service in world.services.values():
            if len(service.live) < service.needed:
                assert not fits(world, service, of_kept), service


@pytest.mark.parametrize("seed", SEEDS)
def test_nobody_starves_who_could_run_beside_the_minimums(seed):
    world, rng = random_world(seed, priorities=[0])
    world.run(1)
    shift_demand(world, rng, share=1)
    world.run(TURN_S)

    def above_minimum(other, node):
        # A minimum may end up on any node, so it is taken to be on each.
        held = gpus_on(world, other, other.replicas, node)
        shape = world.shape_of(other)
        return held - other.minimum * shape.size * (node in (*shape.nodes, *shape.quotas))

    unserved = {k for k, s in world.services.items() if s.needed and fits(world, s, above_minimum)}
    for _ in range(2 * len(world.services) * TURN_S):
        if not unserved:
            break
        world.step()
        unserved -= {key for key, count in world.counts().items() if count}
    assert not unserved


@pytest.mark.parametrize("seed", SEEDS)
def test_a_steady_demand_comes_to_rest_but_for_turns(seed):
    world, rng = random_world(seed)
    for _ in range(3):
        shift_demand(world, rng)
        world.run(10)
    world.run(3 * TURN_S)
    starts, preemptions = world.starts, len(world.preemptions)
    unserved = False
    for _ in range(2 * TURN_S):
        world.step()
        unserved |= any(s.needed and not s.live for s in world.services.values())
    if not unserved:
        assert (world.starts, len(world.preemptions)) == (starts, preemptions)


@pytest.mark.parametrize("seed", SEEDS[5:40])
def test_a_namespace_gains_nothing_by_overstating_or_splitting_its_need(seed):
    rng = random.Random(seed)
    gpus, truth = rng.randint(2, 12), rng.randint(1, 8)
    others = {f"{name}/s": rng.randint(1, 8) for name in "bcd"[: rng.randint(1, 3)]}
    comes_first = rng.random() < 0.5

    def mean_gpus(needs):
        """Returns the GPUs that namespace a has over time, as far as it truly needs them."""
        world = World(gpus)
        own = {f"a/s{number}": needed for number, needed in enumerate(needs)}
        for arrivals in (own, others) if comes_first else (others, own):
            for key, needed in arrivals.items():
                world.add(key, needed=needed)
            world.run(TURN_S)
        held = [min(truth, world.run(1).held_by("a")) for _ in range(4 * TURN_S)]
        return sum(held) / len(held)

    honest = mean_gpus([truth])
    assert honest > 0
    for needs in ([40], [1] * truth, [1] * 12, [5] * 5):
        # Where whole namespaces take turns, the share of the time varies a little with their order.
        assert mean_gpus(needs) <= honest + (0.2 if honest < 1 else 0), needs


@pytest.mark.parametrize("seed", SEEDS[:20])
def test_with_gpus_to_spare_everybody_has_what_it_would_keep(seed):
    world, rng = random_world(seed)
    world.inventory = world.inventory._replace(gpus=dict.fromkeys(world.inventory.gpus, 1000))
    for _ in range(10):
        shift_demand(world, rng)
        wanted = {key: max(s.needed, s.kept) for key, s in world.services.items()}
        assert world.run(1).counts() == wanted
    assert world.preemptions == []


def test_turns_are_even_and_cost_a_tenth_of_the_time_at_most():
    world = World(2)
    for name in "uvwxyz":
        world.add(f"a/{name}")
    served_s = Counter()
    for _ in range(30 * TURN_S):
        served_s.update(world.run(1).counts())
    assert min(served_s.values()) > 0.8 * max(served_s.values())
    assert world.starts * START_S <= 0.1 * 2 * world.now_s
