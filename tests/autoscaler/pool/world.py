"""A cluster reduced to its GPUs, in which the pool's grants are carried out second by second."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass, field, replace

from autoscaler.fleets.interface import ServiceState
from autoscaler.policy.decision import Decision
from autoscaler.pool.model import Inventory, ReplicaShape
from autoscaler.pool.pool import GpuPool
from autoscaler.replica_plan import ReplicaInfo
from autoscaler.revisions import ServiceDecision
from manifests.spec import Scaling, ServiceSpec
from serve.protocol import ReplicaStatus

START_S, DRAIN_S = 4, 3
READY, DRAINING = ReplicaStatus(phase="ready"), ReplicaStatus(phase="draining")


@dataclass
class Service:
    key: str
    needed: int = 1
    kept: int = 0  # at least the needed
    minimum: int = 0
    gpus: int = 1
    shape: dict = field(default_factory=dict)  # further fields of its ReplicaShape
    starts: bool = True  # false if its pods are never placed
    replicas: list = field(default_factory=list)

    @property
    def live(self):
        return [replica for replica in self.replicas if not replica.draining]

    @property
    def namespace(self):
        return self.key.partition("/")[0]


class World:
    """Plays the fleet, and checks at each step that no node or quota is overfull."""

    def __init__(self, nodes, *services, quotas=None, **pool_options):
        self.nodes = nodes if isinstance(nodes, dict) else {"n": nodes}
        self.inventory = Inventory(self.nodes | (quotas or {}))
        self.services = {service.key: service for service in services}
        self.pool, self.now_s = GpuPool(**pool_options), 0
        self.preemptions = []  # the time, the victim's key and the Preemption
        self.starts = 0
        self._ids, self._gone_at_s = itertools.count(), {}

    def add(self, key, **fields):
        self.services[key] = Service(key, **fields)
        return self.services[key]

    def shape(self, state, revision="", *, lacks=False):
        return self.shape_of(self.services[state.service.key])

    def shape_of(self, service):
        return ReplicaShape(service.gpus, frozenset(self.nodes))._replace(**service.shape)

    def run(self, seconds):
        for _ in range(seconds):
            self.step()
        return self

    def step(self):
        self.now_s += 1
        for service in self.services.values():
            service.replicas = [
                r for r in service.replicas if self._gone_at_s.get(r.id, 1e9) > self.now_s
            ]
            self.pool.update(self._state(service), self._decision(service), START_S)
        self.pool.allocate(self, self.now_s)
        self.preemptions += [(self.now_s, *each) for each in self.pool.new_preemptions]
        for service in self.services.values():
            self._reconcile(service)
        assert all(used <= self.inventory.gpus[node] for node, used in self.used().items())

    def used(self):
        used = Counter()
        for service in self.services.values():
            shape = self.shape_of(service)
            for replica in service.replicas:
                used.update(dict(replica.gpus))
                used.update(dict.fromkeys(shape.quotas, shape.size))
        return used

    def counts(self):
        return {key: len(service.live) for key, service in self.services.items()}

    def held_by(self, namespace):
        members = [s for s in self.services.values() if s.namespace == namespace]
        return sum(len(s.live) * self.shape_of(s).size for s in members)

    def grant(self, key):
        return self.pool.grants[key].revisions[""]

    def _state(self, service):
        namespace, name = service.key.split("/")
        spec = ServiceSpec(name, namespace, name, "", Scaling(service.minimum, 100))
        return ServiceState(spec, tuple(service.replicas), len(service.live))

    def _decision(self, service):
        kept = max(service.kept, service.needed)
        return ServiceDecision(Decision(kept, "", kept - service.needed))

    def _reconcile(self, service):
        grant = self.pool.grants[service.key]
        service.kept = size = grant.limit(self._decision(service)).unsplit.replicas
        plan = grant.plan(service.replicas, {"": size})[""]
        leaving = {p.replica for p in grant.preemptions} | {r.id for r in plan.drain}
        for index, replica in enumerate(service.replicas):
            if replica.id in leaving and not replica.draining:
                service.replicas[index] = replace(replica, status=DRAINING)
                self._gone_at_s[replica.id] = self.now_s + DRAIN_S
        for nomination in self.grant(service.key).nominations[: plan.start * service.starts]:
            gpus = tuple((n, pods * service.gpus) for n, pods in Counter(nomination.nodes).items())
            id = f"{service.key}-{next(self._ids)}"
            service.replicas.append(ReplicaInfo(id, "", "", READY, START_S, gpus=gpus))
            self.starts += 1


def random_world(seed, priorities=(0, 0, 0, 5)):
    """Returns unlike nodes, and more services than they hold, with selectors, gangs and a quota."""
    rng = random.Random(seed)
    nodes = {f"n{number}": rng.choice([2, 4, 4, 8]) for number in range(rng.randint(1, 4))}
    world = World(nodes, quotas={"quota": rng.randint(4, 8)})
    for number in range(rng.randint(2, 9)):
        namespace = rng.choice("abc")
        allowed = (
            rng.sample(sorted(nodes), rng.randint(1, len(nodes))) if rng.random() < 0.3 else nodes
        )
        shape = {
            "nodes": frozenset(allowed),
            "pods": rng.choice([1, 1, 1, 1, 2]),
            "priority": rng.choice(priorities),
            "quotas": ("quota",) if namespace == "c" else (),
        }
        minimum = rng.choice([0, 0, 0, 1])
        gpus = rng.choice([1, 1, 1, 2, 4])
        world.add(f"{namespace}/s{number}", needed=minimum, minimum=minimum, gpus=gpus, shape=shape)
    return world, rng


def shift_demand(world, rng, share=0.4):
    for service in world.services.values():
        if rng.random() < share:
            service.needed = max(service.minimum, rng.choice([0, 0, 1, 1, 2, 3, 6]))
            service.kept = rng.choice([0, len(service.live)])
