"""Exports the autoscaler's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from autoscaler.fleets.interface import GatewayStatus, ServiceState
from autoscaler.loop import ControlLoop
from autoscaler.observability.gpu_map import describe_pool
from autoscaler.observability.recorder import HistoryRecorder
from autoscaler.observability.status import (
    current_decision,
    current_health,
    current_scaling,
    describe_gpus,
    describe_objective,
)

_PREFIX = "headrace_autoscaler_"
_LABELS = ("namespace", "service")
_GAUGE_HELP = {
    "desired_replicas": "The count that the policy asks for.",
    "min_replicas": "The manifest's minReplicas.",
    "max_replicas": "The manifest's maxReplicas.",
    "scale_target": "The load that each replica is meant to have.",
    "starting_seconds": "How long the oldest unready replica has been starting on its node.",
    "gpus": "The GPUs that its replicas hold.",
    "waiting_for_gpus": "The replicas that it needs and that have no GPUs.",
    "gpu_wait_seconds": "How long it has been waiting for GPUs.",
    "problem": "1 while the status names a problem.",
    "objective_capacity": "The requests at once that a replica carries within the objective.",
    "objective_attainment_ratio": "The share of recent requests that met the objective.",
    "objective_goal_ratio": "The share of requests that are to meet the objective.",
    "objective_unreachable": "1 while no number of replicas can meet the objective.",
}


class AutoscalerMetrics(Collector):
    """Collects the metrics. Only the leader reports on services, so that sums are right."""

    def __init__(self, loop: ControlLoop, recorder: HistoryRecorder) -> None:
        self._loop, self._recorder = loop, recorder

    def collect(self) -> Iterator[Metric]:
        is_leader = self._loop.fleet.is_leader
        leader = GaugeMetricFamily(_PREFIX + "leader", "1 on the autoscaler that acts.", is_leader)
        gauges = {
            name: GaugeMetricFamily(_PREFIX + name, help_text, labels=_LABELS)
            for name, help_text in _GAUGE_HELP.items()
        }
        replicas = GaugeMetricFamily(_PREFIX + "replicas", "Replicas.", labels=[*_LABELS, "state"])
        replica_seconds = CounterMetricFamily(
            _PREFIX + "replica_seconds",
            "Replicas' time, starts and drains included.",
            labels=_LABELS,
        )
        gpu_seconds = CounterMetricFamily(
            _PREFIX + "gpu_seconds", "The time for which it has held GPUs.", labels=_LABELS
        )
        preemptions = CounterMetricFamily(
            _PREFIX + "preemptions", "Its replicas that gave way.", labels=[*_LABELS, "cause"]
        )
        health = GaugeMetricFamily(
            _PREFIX + "health", "1 for the state that it is in.", labels=[*_LABELS, "state"]
        )
        conditions = GaugeMetricFamily(
            _PREFIX + "condition",
            "1 for each thing that is wrong with it.",
            labels=[*_LABELS, "kind", "severity"],
        )
        states = self._loop.states if is_leader else {}
        for key, state in states.items():
            labels = [state.service.namespace, state.service.name]
            with self._loop.errors.catch(key, "compute its metrics"):
                for name, value in self._gauge_values(state).items():
                    gauges[name].add_metric(labels, float(value))
                replicas.add_metric([*labels, "ready"], len(state.ready))
                replicas.add_metric([*labels, "starting"], len(state.starting))
                replicas.add_metric([*labels, "draining"], sum(r.draining for r in state.replicas))
                judged = current_health(self._loop, state, self._recorder.histories[key])
                health.add_metric([*labels, judged.state], 1)
                for condition in judged.conditions:
                    conditions.add_metric([*labels, condition.kind, condition.severity], 1)
            problems = state.problem, state.access.problem, self._loop.errors.problem(key)
            gauges["problem"].add_metric(labels, any(problems))
            if history := self._recorder.histories.get(key):
                replica_seconds.add_metric(labels, history.replica_seconds)
                gpu_seconds.add_metric(labels, history.gpu_seconds)
            if log := self._loop.preemptions.get(key):
                for cause, count in log.counts.items():
                    preemptions.add_metric([*labels, cause.name.lower()], count)
        yield from (leader, *gauges.values(), replicas, replica_seconds, gpu_seconds, preemptions)
        yield from (health, conditions)
        if is_leader:
            yield from _fleet_metrics(self._loop, self._recorder)
        gateways = self._loop.fleet.gateways
        if is_leader and gateways and gateways.status:
            yield from _gateway_metrics(gateways.status)

    def _gauge_values(self, state: ServiceState) -> dict[str, float]:
        scaling, scaler = state.service.scaling, self._loop.scalers.get(state.service.key)
        gpus = describe_gpus(self._loop, state)
        starting_s = (min(replica.unready_s, replica.placed_for_s) for replica in state.starting)
        values: dict[str, float | None] = {
            "desired_replicas": current_decision(state, scaler).replicas,
            "min_replicas": scaling.min_replicas,
            "max_replicas": scaling.max_replicas,
            "scale_target": current_scaling(state, scaler).target,
            "starting_seconds": max(starting_s, default=0),
            "gpus": gpus["gpus"],
            "waiting_for_gpus": gpus["waiting_for_gpus"],
            "gpu_wait_seconds": gpus["gpu_wait"]["seconds"] if gpus["gpu_wait"] else 0,
        }
        if objective := describe_objective(state, scaler):
            values |= {
                "objective_capacity": objective["capacity"],
                "objective_attainment_ratio": objective["attainment"],
                "objective_goal_ratio": objective["percent"] / 100,
                "objective_unreachable": bool(objective["unreachable"]),
            }
        return {name: value for name, value in values.items() if value is not None}


def _by_label(name: str, help_text: str, label: str, values: dict[str, float]) -> Metric:
    family = GaugeMetricFamily(_PREFIX + name, help_text, labels=[label])
    for label_value, value in values.items():
        family.add_metric([label_value], value)
    return family


def _fleet_metrics(loop: ControlLoop, recorder: HistoryRecorder) -> Iterator[Metric]:
    if loop.fleet.gpus:  # or else the free ones are not known, and the pool would look full
        yield _by_label("pool_gpus", "The GPUs of the pool.", "use", describe_pool(loop)["by_use"])
    refused = len(loop.fleet.refused_manifests)
    yield GaugeMetricFamily(_PREFIX + "refused_manifests", "Those of no running service.", refused)
    is_silent = recorder.gateways_are_silent
    yield GaugeMetricFamily(_PREFIX + "gateways_silent", "1 while none answers.", is_silent)


def _gateway_metrics(status: GatewayStatus) -> Iterator[Metric]:
    decision, scaling = status.decision, status.scaling
    counts: dict[str, float] = {s: getattr(status, s) for s in ("ready", "starting", "draining")}
    yield _by_label("gateways", "Gateways.", "state", counts)
    desired: dict[str, float] = {decision.cause: decision.replicas}
    yield _by_label("desired_gateways", "The count that the policy asks for.", "reason", desired)
    loads = {"cpu": decision.cpu, "memory": decision.memory}
    yield _by_label("gateway_load", "The sum of the gateways' shares in use.", "resource", loads)
    yield GaugeMetricFamily(_PREFIX + "min_gateways", "The setting minGateways.", scaling.minimum)
    yield GaugeMetricFamily(_PREFIX + "max_gateways", "The setting maxGateways.", scaling.maximum)
