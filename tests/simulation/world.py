"""Builds two gateways, an autoscaler and three services that share too few GPUs, and loads them."""

import asyncio
import math
import random
import zlib
from collections import Counter
from dataclasses import dataclass, field

from autoscaler.load import LoadReader
from autoscaler.loop import ControlLoop
from manifests.spec import Scaling, ServiceSpec
from serve.gateway.health_check import HealthChecker
from serve.gateway.memory_budget import MemoryBudget
from serve.gateway.proxy import Proxy
from serve.gateway.router import Router
from serve.protocol import LoadReport
from tests.simulation.client import Client
from tests.simulation.faults import Faults
from tests.simulation.fleet import Fleet
from tests.simulation.network import Network, VirtualTimeLoop

_GPUS = 12
_MIN_REPLICAS = {"chat": 3, "code": 0, "search": 0}
_RATES_RPS = (0, 1, 5, 15, 30)  # each service draws one for a while


@dataclass
class Report:
    """What one run did, and which of its requests ended in a way that the docs do not allow."""

    outcomes: Counter = field(default_factory=Counter)
    faults: Counter = field(default_factory=Counter)
    violations: list = field(default_factory=list)
    checksum: int = 0  # of when and how each request ended

    def __str__(self):
        lines = [f"  {count} {outcome}" for outcome, count in self.outcomes.most_common()]
        lines.append("  " + ", ".join(f"{name} {n}" for name, n in sorted(self.faults.items())))
        lines.append(f"  {len(self.violations)} violations; checksum {self.checksum:08x}")
        return "\n".join([*lines, *self.violations[:10]])


class Gateway:
    """The parts of `run_gateway` that need no socket."""

    def __init__(self, world, id):
        self.id, self.cut_off_until_s, self._world = id, 0, world
        self.router = Router(1000, MemoryBudget(2 << 30))
        self.health_checker = HealthChecker(world.network)
        self.proxy = Proxy(self.router, world.network, self.health_checker)
        world.network.servers[id] = self
        world.spawn(self.health_checker.run())
        world.spawn(self._follow_routes())

    async def get(self, path):
        now_s = self._world.now_s()
        if now_s < self.cut_off_until_s:
            await asyncio.Future()
        loads = self.router.loads(now_s), self.router.canary_loads(now_s)
        return 200, LoadReport(self.id, now_s, *loads).to_json()

    async def _follow_routes(self):
        while True:
            await asyncio.sleep(0.1)
            now_s, table = self._world.now_s(), self._world.control_loop.publisher.table
            if table and table.version != self.router.version and now_s >= self.cut_off_until_s:
                self.router.update(table, now_s)
            self.router.dispatch(now_s)


class World:
    def __init__(self, seed):
        self.rng, self.report = random.Random(seed), Report()
        self.now_s = asyncio.get_running_loop().time
        self.faults, self.network = self.report.faults, Network()
        self.ran_on, self.kills = {}, Counter()  # by question: where it ran, and how many it killed
        self.sudden_exits = {}  # by question: when replicas died that had only just been sent it
        self._tasks, self._clients, self._asked = {}, {}, 0
        self._weights = {name: {"w0": math.inf} for name in _MIN_REPLICAS}  # and until when
        services = [
            ServiceSpec(name, name, name, "w0", Scaling(minimum, 8, target=6), timeout_s=300)
            for name, minimum in _MIN_REPLICAS.items()
        ]
        self.fleet = Fleet(self, services, _GPUS)
        self.elect()
        self.gateways = [Gateway(self, f"gateway-{number}") for number in range(2)]

    def spawn(self, coroutine):
        """Starts a task, any exception of which is a violation."""

        def on_done(task):
            del self._tasks[task]
            if not task.cancelled() and (error := task.exception()):
                self.report.violations.append(f"at {self.now_s():.3f} s: {error!r}")

        task = asyncio.create_task(coroutine)
        self._tasks[task] = None
        task.add_done_callback(on_done)
        return task

    def elect(self):
        self.control_loop = ControlLoop(self.fleet, LoadReader(self.network))
        self.autoscaler = self.spawn(self.control_loop.run())

    def apply(self, spec):
        self.fleet.specs[spec.key] = spec
        self._weights[spec.name][spec.storage_uri] = math.inf

    def weights_since(self, name, since_s):
        """Returns the weights that a service has had in its manifest or on a replica since then."""
        return {weights for weights, until_s in self._weights[name].items() if until_s >= since_s}

    def ask(self, model, **more):
        rng, self._asked = self.rng, self._asked + 1
        fields = {"model": model, "prompt": f"q{self._asked}", "stream": rng.random() < 0.6}
        fields |= {"max_tokens": rng.randint(1, 7), "token_s": rng.uniform(0.02, 0.5)}
        if rng.random() < 0.05:
            fields["n"] = 2  # such a stream cannot be resumed
        leaves_after_s = rng.uniform(0, 3) if rng.random() < 0.02 and not more else None
        client = Client(self, rng.choice(self.gateways), fields | more, leaves_after_s)
        self._clients[client] = self.spawn(self._ask(client, fields["prompt"]))

    async def run(self, requests):
        await asyncio.sleep(10)  # for the first replicas
        faults = Faults(self).start()
        self.spawn(self._retire_weights())
        await asyncio.gather(*(self._load(name, requests) for name in _MIN_REPLICAS))
        while self._clients:
            await asyncio.sleep(1)
        for task in faults:
            task.cancel()
        await asyncio.sleep(5)
        self._check_nothing_is_held()

    async def _load(self, name, requests):
        while self._asked < requests:
            rate_rps, until_s = (
                self.rng.choice(_RATES_RPS),
                self.now_s() + self.rng.uniform(20, 120),
            )
            while self.now_s() < until_s and self._asked < requests:
                await asyncio.sleep(self.rng.expovariate(rate_rps or 1))
                if rate_rps:
                    self.ask(name)

    async def _ask(self, client, question):
        report = self.report
        try:
            outcome = await client.ask()
        except AssertionError as error:
            outcome = "violation"
            report.violations.append(f"{question} at {self.now_s():.3f} s: {error}")
        finally:
            del self._clients[client]
            self.ran_on.pop(question, None)
            self.sudden_exits.pop(question, None)
        report.outcomes[outcome] += 1
        report.checksum = zlib.crc32(f"{question}{outcome}{self.now_s()}".encode(), report.checksum)

    async def _retire_weights(self):
        while True:
            await asyncio.sleep(1)
            specs = [*self.fleet.specs.values(), *(p.spec for p in self.fleet.processes.values())]
            in_use = {(spec.name, spec.storage_uri) for spec in specs}
            for name, history in self._weights.items():
                for weights, until_s in history.items():
                    is_used = (name, weights) in in_use
                    history[weights] = math.inf if is_used else min(until_s, self.now_s())

    def _check_nothing_is_held(self):
        held = {
            p.id: p.replica.running
            for p in self.fleet.processes.values()
            if p.frozen_since_s == math.inf
        }
        for gateway in self.gateways:
            held[f"{gateway.id}'s memory"] = gateway.router.budget.request_bytes
            for key, service in gateway.router.services.items():
                load = service.queue.load(self.now_s())
                held[f"{gateway.id}'s {key}"] = abs(load.running) + abs(load.waiting)
                for backend in service.queue._backends.values():
                    name = f"{gateway.id}'s {backend.endpoint.id}"
                    held[name] = abs(backend.in_flight) + abs(backend.pending_prefill_bytes)
            for url, replica in gateway.health_checker._replicas.items():
                held[f"{gateway.id}'s checks of {url}"] = len(replica.attempts)
        self.report.violations += [f"{name} still holds {n}" for name, n in held.items() if n]


def simulate(seed, requests):
    """Runs one seed until so many requests have been sent and all have ended."""

    async def run():
        world = World(seed)
        await world.run(requests)
        return world.report

    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        return runner.run(run())
