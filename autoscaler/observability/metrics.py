"""The autoscaler's Prometheus metrics. Only the leader reports on services, so sums are right."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from autoscaler.loop import ControlLoop
from autoscaler.observability.recorder import Recorder
from autoscaler.observability.status import decision_of

_PREFIX, _LABELS = "headrace_autoscaler_", ("namespace", "service")
_GAUGES = {
    "desired_replicas": "The count that the policy asks for.",
    "min_replicas": "The manifest's minReplicas.",
    "max_replicas": "The manifest's maxReplicas.",
    "scale_target": "The load that each replica is meant to have.",
    "starting_seconds": "How long the oldest unready replica has been starting.",
    "problem": "1 while the status names a problem.",
}


class AutoscalerMetrics(Collector):
    def __init__(self, controller: ControlLoop, recorder: Recorder) -> None:
        self._controller, self._recorder = controller, recorder

    def collect(self) -> Iterator[Metric]:
        leading = self._recorder.fleet.leading
        leader = GaugeMetricFamily(_PREFIX + "leader", "1 on the autoscaler that acts.", leading)
        gauges = [
            GaugeMetricFamily(_PREFIX + n, help, labels=_LABELS) for n, help in _GAUGES.items()
        ]
        replicas = GaugeMetricFamily(_PREFIX + "replicas", "Replicas.", labels=[*_LABELS, "state"])
        used = CounterMetricFamily(
            _PREFIX + "replica_seconds",
            "Replicas' time, starts and drains included.",
            labels=_LABELS,
        )
        for state in self._controller.states if leading else ():
            service, scaling = state.service, state.service.scaling
            labels = [service.namespace, service.name]
            values = (
                decision_of(state, self._controller.sizers.get(service.key)).replicas,
                scaling.min_replicas,
                scaling.max_replicas,
                scaling.target,
                max((replica.start_s for replica in state.starting), default=0),
                bool(state.problem or state.access.problem),
            )
            for gauge, value in zip(gauges, values, strict=True):
                gauge.add_metric(labels, value)
            for name in ("ready", "starting", "draining"):
                replicas.add_metric([*labels, name], sum(getattr(r, name) for r in state.replicas))
            if history := self._recorder.histories.get(service.key):
                used.add_metric(labels, history.replica_seconds)
        return iter([leader, *gauges, replicas, used])
