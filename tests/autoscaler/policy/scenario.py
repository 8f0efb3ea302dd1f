"""Runs the policy in the simulator, behind the real scaler, queue and balancer."""

import random

from loadtest.simulator.simulation import Simulation, SimulationSetup
from loadtest.workload import ScheduledRequest
from manifests.spec import Scaling, ServiceSpec
from serve.engines.profile import LatencyProfile

TOKEN_S = 0.02  # of a request that runs alone


class Scenario(Simulation):
    """A simulation whose load is stated in seconds of work.

    A request that runs alone takes `service_s`, give or take the share `spread`. Each other request
    in its batch adds the share `slowdown` to that. The autoscaler has to learn `start_s`.
    """

    def __init__(
        self,
        min_replicas=1,
        max_replicas=64,
        metric="concurrency",
        target=5,
        start_s=120,
        service_s=7,
        spread=0.3,
        slowdown=0,
        seed=0,
        forecast=True,
        max_sequences=64,
        **spec,
    ):
        scaling = Scaling(min_replicas, max_replicas, metric, target, forecast=forecast)
        service = ServiceSpec("demo", "default", "demo", "", scaling, timeout_s=86_400, **spec)
        profile = LatencyProfile(
            step_s=TOKEN_S * (1 - slowdown),
            step_per_sequence_s=TOKEN_S * slowdown,
            prompt_token_s=0,
            max_sequences=max_sequences,
        )
        super().__init__(SimulationSetup(service, profile, start_s, assumed_start_s=60))
        self.service_s, self.spread, self.rng = service_s, spread, random.Random(seed)
        self.until_next_arrival = 0.0  # in mean gaps, so that it carries over a change of rate

    def request(self, at_s, service_s=None):
        service_s = service_s or self.service_s * self.rng.uniform(1 - self.spread, 1 + self.spread)
        return ScheduledRequest(at_s, prompt_tokens=1, output_tokens=round(service_s / TOKEN_S))

    def submit(self, count=1, service_s=None):
        self.schedule(self.request(self.now_s, service_s) for _ in range(count))

    def play(self, seconds, rate=0, clients=0, evenly=False):
        """Sends `rate` requests a second, or runs closed-loop `clients`. Returns each size."""
        while self.until_next_arrival < rate * seconds:
            self.schedule([self.request(self.now_s + self.until_next_arrival / rate)])
            self.until_next_arrival += 1 if evenly else self.rng.expovariate(1)
        self.until_next_arrival -= rate * seconds
        self.set_clients(clients, self.request)
        return [self.step().desired for _ in range(seconds)]

    @property
    def latest(self):
        return self.run.samples[-1]
