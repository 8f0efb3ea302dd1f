"""The real policy, queue and planner against batching replicas, in virtual time."""

import itertools
import random
from dataclasses import dataclass, field

from autoscaler.fleets.interface import ServiceState
from autoscaler.load import traffic_between
from autoscaler.policy.observation import Traffic
from autoscaler.replica_plan import ReplicaInfo, plan_replicas
from autoscaler.routes import build_routes
from autoscaler.scaler import RevisionScaler
from manifests.spec import Scaling, ServiceSpec
from serve.gateway.fair_queue import QueuedRequest
from serve.gateway.queue import QueueFull, ServiceQueue
from serve.protocol import LoadReport, ReplicaStatus

STEP_S = 0.25


@dataclass
class Machine:
    born_s: float
    draining: bool = False
    work: dict = field(default_factory=dict)  # seconds left for each ticket, if it ran alone


class Rehearsal:
    """A request alone takes `service_s`, and each neighbour adds `slowdown` of that."""

    def __init__(self, low=1, high=64, target=5, start_s=120, service_s=7, slowdown=0, **settings):
        scaling = Scaling(low, high, settings.pop("metric", "concurrency"), target)
        self.random = random.Random(settings.pop("seed", 0))
        self.service = ServiceSpec("demo", "default", "demo", "", scaling, **settings)
        self.start_s, self.service_s, self.slowdown = start_s, service_s, slowdown
        self.now_s, self.size, self.sizes = 0.0, low, []
        self.visible, self.stalled = True, False
        self.machines = {f"first{n}": Machine(-start_s) for n in range(low)}
        self.queue = ServiceQueue(build_routes([self.state()], "")[0], 0)
        self.finished = self.refused = 0
        self._ids, self._due, self._report = itertools.count(), 0.0, None
        self.restart_autoscaler()

    def restart_autoscaler(self):
        self.scaler, self._report = RevisionScaler(first_start_s=60), None

    def submit(self, count=1, service_s=None):
        def start(ticket):
            work_s = service_s or self.service_s * self.random.uniform(0.7, 1.3)
            self.machines[ticket.backend.endpoint.id].work[ticket] = work_s

        for _ in range(count):
            ticket = QueuedRequest(1, None)
            ticket.wake = lambda ticket=ticket: start(ticket)
            try:
                self.queue.enqueue(ticket, self.now_s)
            except QueueFull:
                self.refused += 1

    def run(self, seconds, rate=0, users=0, even=False):
        """Open-loop arrivals at `rate`, or `users` in a closed loop. Returns each second's size."""
        first = len(self.sizes)
        for _ in range(int(seconds / STEP_S)):
            self.now_s += STEP_S
            self._work()
            self._due -= rate * STEP_S
            while self._due < 0:
                self.submit()
                self._due += 1 if even else self.random.expovariate(1)
            self.submit(users - self.queue.running - self.queue.waiting)
            self.queue.dispatch(self.now_s)
            if self.now_s % 1 == 0:
                self._control()
        return self.sizes[first:]

    def state(self):
        replicas = []
        for id, machine in self.machines.items():
            age_s = self.now_s - machine.born_s
            phase = (
                "draining" if machine.draining else "ready" if age_s >= self.start_s else "loading"
            )
            stalled = self.stalled and id == "first0"
            status = ReplicaStatus(
                phase=phase, capacity=64, running=len(machine.work), stalled=stalled
            )
            replicas.append(ReplicaInfo(id, "r", "", status, min(age_s, self.start_s)))
        return ServiceState(self.service, tuple(replicas), self.size)

    def _work(self):
        for id, machine in list(self.machines.items()):
            progress_s = STEP_S / (1 + self.slowdown * max(0, len(machine.work) - 1))
            for ticket in [] if self.stalled else list(machine.work):
                machine.work[ticket] -= progress_s
                if machine.work[ticket] <= 0:
                    del machine.work[ticket]
                    self.finished += 1
                    self.queue.release(ticket, self.now_s, completed=True)
            if machine.draining and not machine.work:
                del self.machines[id]

    def _control(self):
        traffic = Traffic()
        if self.visible:
            report = LoadReport("boot", self.now_s, {"demo": self.queue.load(self.now_s)})
            traffic, self._report = traffic_between(self._report, report)["demo"], report
        state = self.state()
        self.size = self.scaler.decide(state, traffic, self.visible, self.now_s).replicas
        self.sizes.append(self.size)
        plan = plan_replicas(state.replicas, "r", self.size, room=self.size)
        for replica in plan.drain:
            self.machines[replica.id].draining = True
        self.machines |= {str(next(self._ids)): Machine(self.now_s) for _ in range(plan.start)}
        self.queue.update(build_routes([self.state()], "")[0], self.now_s)
