"""The metrics that a replica has under any engine."""

from collections.abc import Iterator
from typing import get_args

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from serve.protocol import Phase
from serve.replica.replica import Replica

_PREFIX = "headrace_replica_"


class ReplicaMetrics(Collector):
    def __init__(self, replica: Replica) -> None:
        self._replica = replica

    def collect(self) -> Iterator[Metric]:
        replica = self._replica
        yield GaugeMetricFamily(_PREFIX + "running", "Requests admitted.", replica.running)
        yield GaugeMetricFamily(
            _PREFIX + "waiting", "Sequences that wait for a place in the batch.", replica.waiting
        )
        yield CounterMetricFamily(_PREFIX + "refusals", "Requests turned away.", replica.refused)
        phases = GaugeMetricFamily(_PREFIX + "phase", "1 for the current phase.", labels=["phase"])
        for phase in get_args(Phase):
            phases.add_metric([phase], phase == replica.phase)
        yield phases
        startup = GaugeMetricFamily(
            _PREFIX + "startup_seconds", "How long each phase of the start took.", labels=["phase"]
        )
        for phase, seconds in replica.phase_seconds.items():
            startup.add_metric([phase], seconds)
        yield startup
