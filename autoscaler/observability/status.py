"""Describes a service for /status, which `headrace status` and the dashboard read."""

from typing import Any

from autoscaler.fleets.interface import ServiceState
from autoscaler.policy.observation import Decision, Traffic
from autoscaler.routes import traffic_shares
from autoscaler.scaler import ServiceScaler


def current_decision(state: ServiceState, scaler: ServiceScaler | None) -> Decision:
    """Returns the decision to show. A standby shows the count that the leader has set."""
    if not scaler or not scaler.decision:
        return Decision(state.size, "no decision yet")
    decision = scaler.decision.total
    return decision if state.is_leader else decision._replace(replicas=state.size)


def describe_service(state: ServiceState, scaler: ServiceScaler | None) -> dict[str, Any]:
    service = state.service
    decision = current_decision(state, scaler)
    traffic = scaler.traffic if scaler else Traffic()
    problem = _describe_problems(state)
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
            | replica.status.model_dump(exclude={"notes", "timings"})
            for replica in state.replicas
        ],
    }


def _describe_problems(state: ServiceState) -> str:
    problems = [state.access.problem]
    # When a rejected edit closes a service, the problem with its keys already quotes the other.
    if state.problem not in state.access.problem:
        problems.append(state.problem)
    return "; ".join(filter(None, problems))
