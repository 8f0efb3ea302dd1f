"""Injects faults. Each kind comes at random times of its own, so that they overlap."""

import asyncio
import logging
from dataclasses import replace

log = logging.getLogger(__name__)


class Faults:
    def __init__(self, world):
        self._world, self._rng = world, world.rng

    def start(self):
        mean_gaps_s = {
            self.kill: 25,
            self.kill_several: 50,
            self.crash_engine: 80,
            self.poison: 80,
            self.freeze: 50,
            self.lose_connections: 15,
            self.slow_network: 40,
            self.stale_routes: 40,
            self.roll_out: 40,
            self.change_leader: 80,
        }
        return [self._world.spawn(self._repeat(*entry)) for entry in mean_gaps_s.items()]

    async def _repeat(self, fault, mean_gap_s):
        while True:
            await asyncio.sleep(self._rng.expovariate(1 / mean_gap_s))
            log.info("%.3f s: %s", self._world.now_s(), fault.__name__)
            self._world.faults[fault.__name__] += 1
            await fault()

    def _busy(self, count=1):
        """Returns up to `count` busy replicas of one service."""
        busy = [p for p in self._world.fleet.processes.values() if p.connections]
        self._rng.shuffle(busy)
        return [process for process in busy if process.spec.key == busy[0].spec.key][:count]

    async def kill(self):
        for process in self._busy():
            process.kill()

    async def kill_several(self):
        for process in self._busy(self._rng.randint(2, 4)):
            process.kill()
            await asyncio.sleep(self._rng.uniform(0, 0.005))

    async def crash_engine(self):
        for process in self._busy():
            process.engine.crash()

    async def poison(self):
        for process in self._busy():
            kills_after_s = self._rng.choice([0.001, 0.05, 0.5, 2])
            self._world.ask(process.spec.name, kills_after_s=kills_after_s)

    async def freeze(self):
        for process in self._busy():
            process.freeze()
            await asyncio.sleep(self._rng.uniform(1, 30))  # past 20 s, the fleet has killed it
            process.thaw()

    async def lose_connections(self):
        for process in self._busy():
            share = self._rng.choice([0.1, 1])
            for connection in list(process.connections):
                if self._rng.random() < share:
                    connection.lose(self._rng)

    async def slow_network(self):
        for process in self._busy():
            process.delay_s = self._rng.uniform(0.05, 0.5)
            await asyncio.sleep(self._rng.uniform(1, 20))
            process.delay_s = 0

    async def stale_routes(self):
        gateway = self._rng.choice(self._world.gateways)
        gateway.cut_off_until_s = self._world.now_s() + self._rng.uniform(1, 20)

    async def roll_out(self):
        """Changes a variable, and now and then the weights, or asks for a canary."""
        spec = self._rng.choice(list(self._world.fleet.specs.values()))
        number = self._world.faults["roll_out"]
        spec = replace(spec, container={"env": [{"name": "EDIT", "value": str(number)}]})
        spec = replace(spec, canary_percent=self._rng.choice([None] * 5 + [30]))
        if self._rng.random() < 0.15:
            spec = replace(spec, storage_uri=f"w{number}")
        self._world.apply(spec)

    async def change_leader(self):
        self._world.autoscaler.cancel()
        await asyncio.sleep(self._rng.uniform(0, 15))
        self._world.elect()
