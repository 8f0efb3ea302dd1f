"""One service as /status shows it."""

from typing import Any

from autoscaler.fleets.interface import ServiceState
from autoscaler.policy.observation import Decision, Traffic
from autoscaler.routes import traffic_shares
from autoscaler.scaler import ServiceScaler


def decision_of(state: ServiceState, sizer: ServiceScaler | None) -> Decision:
    if not sizer or not sizer.sizing:
        return Decision(state.size, "no decision yet")
    decision = sizer.sizing.total
    return decision if state.is_leader else decision._replace(replicas=state.size)


def describe(state: ServiceState, sizer: ServiceScaler | None) -> dict[str, Any]:
    service = state.service
    decision = decision_of(state, sizer)
    traffic = sizer.whole.traffic if sizer else Traffic()
    # When a refused edit closes a service, the first already quotes the second.
    also = "" if state.problem in state.access.problem else state.problem
    problem = "; ".join(filter(None, [state.access.problem, also]))
    replica_notes = (note for replica in state.replicas for note in replica.status.notes)
    return {
        "name": service.name,
        "namespace": service.namespace,
        "served_name": service.served_name,
        "scale_metric": service.scaling.metric,
        "scale_target": service.scaling.target,
        "min_replicas": service.scaling.min_replicas,
        "max_replicas": service.scaling.max_replicas,
        "ready": len(state.ready),
        "starting": len(state.starting),
        "draining": sum(replica.draining for replica in state.replicas),
        "desired": decision.replicas,
        "running": round(traffic.running),
        "queued": round(traffic.waiting),
        "reason": f"{decision.reason}; {problem}" if problem else decision.reason,
        "problem": problem,
        "keys": None if state.access.keys is None else len(state.access.keys),
        "latest_revision": state.traffic_split.latest,
        "rolled_out_revision": state.traffic_split.history.rolled_out,
        "traffic": [
            {"revision": revision, "percent": percent}
            for revision, percent in traffic_shares(state).items()
        ],
        "notes": list(dict.fromkeys([*state.notes, *replica_notes])),
        "replicas": [
            {"id": replica.id, "revision": replica.revision, "url": replica.url}
            | replica.status.model_dump(exclude={"notes"})
            for replica in state.replicas
        ],
    }
