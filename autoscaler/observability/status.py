"""Describes a service for /status, which `headrace status` and the dashboard read."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from typing import Any

import orjson

from autoscaler.fleets.interface import ServiceState
from autoscaler.loop import ControlLoop
from autoscaler.policy.decision import Decision
from autoscaler.policy.objective.attainment import Attainment, Limits, describe_unreachable
from autoscaler.policy.objective.learner import CapacityLearner
from autoscaler.policy.observation import Traffic
from autoscaler.pool.reasons import explain_preemption
from autoscaler.pool.service_grant import NO_LIMIT
from autoscaler.routes import traffic_shares
from autoscaler.scaler import ServiceScaler
from manifests.spec import Scaling

_DESCRIBE = "describe it"
_NO_GPUS = {"gpus": 0, "waiting_for_gpus": 0, "gpu_wait": None, "gave_way": None}


def status_json(loop: ControlLoop) -> bytes:
    """Returns the body of /status. A service that cannot be described shows only why."""
    entries = filter(None, (_status_entry(loop, state) for state in loop.states.values()))
    return b"[%b]" % b",".join(entries)


def _status_entry(loop: ControlLoop, state: ServiceState) -> bytes:
    key = state.service.key
    with loop.errors.catch(key, _DESCRIBE):
        shown = state
        if errors := loop.errors.problem(key, but=_DESCRIBE):
            shown = replace(state, problem="; ".join(filter(None, (state.problem, errors))))
        entry = describe_service(shown, loop.scalers.get(key)) | describe_gpus(loop, state)
        return orjson.dumps(entry)
    with suppress(Exception):  # the log has the first error
        problem = loop.errors.problem(key)
        bare = ServiceState(state.service, (), state.size, problem=problem, access=state.access)
        return orjson.dumps(describe_service(bare, None) | _NO_GPUS)
    return b""


def current_decision(state: ServiceState, scaler: ServiceScaler | None) -> Decision:
    """Returns the decision to show. A standby shows the count that the leader has set."""
    if not scaler or not scaler.decision:
        return Decision(state.size, "no decision yet")
    decision = scaler.decision.total
    if state.is_leader:
        return decision
    return decision._replace(replicas=state.size, only_kept=max(0, state.size - decision.needed))


def current_scaling(state: ServiceState, scaler: ServiceScaler | None) -> Scaling:
    """Returns the settings whose metric and target are in force: the learnt, or the manifest's."""
    if scaler and scaler.scaling and state.service.scaling.objective:
        return scaler.scaling
    return state.service.scaling


def describe_objective(state: ServiceState, scaler: ServiceScaler | None) -> dict[str, Any] | None:
    """Returns a service's latency objective with what has been learnt of it, if it has one."""
    objective = state.service.scaling.objective
    if not objective:
        return None
    targets = (scaler.learnt_target, scaler.canary_learnt_target) if scaler else (None, None)
    stable, canary = (target.learner if target else None for target in targets)
    unreachable = [describe_unreachable(stable.unreachable)] if stable else []
    if canary and any(canary.unreachable):
        unreachable.append(_describe_unreachable_canary(canary.unreachable))
    return objective.to_json() | {
        "capacity": _capacity(stable),
        "canary_capacity": _capacity(canary),
        "attainment": Attainment(*(part.attainment for part in (stable, canary) if part)).share,
        "unreachable": "; ".join(filter(None, unreachable)),
    }


def _describe_unreachable_canary(best: Limits) -> str:
    return f"for the canary, {describe_unreachable(best)}"


def _canary_warnings(scaler: ServiceScaler | None) -> list[str]:
    """Says that the canary cannot meet the objective, from a record that seldom changes."""
    target = scaler.canary_learnt_target if scaler else None
    if not target or not target.stored or target.stored.revision != target.learner.revision:
        return []
    best = target.stored.unreachable
    return [_describe_unreachable_canary(best)] if any(best) else []


def _capacity(learner: CapacityLearner | None) -> float | None:
    return round(learner.capacity, 2) if learner and learner.capacity else None


def describe_service(state: ServiceState, scaler: ServiceScaler | None) -> dict[str, Any]:
    service, scaling = state.service, current_scaling(state, scaler)
    decision = current_decision(state, scaler)
    traffic = scaler.traffic if scaler else Traffic()
    problem = _describe_problems(state)
    objective_notes = *state.objective_warnings, *_canary_warnings(scaler)
    replica_notes = (note for replica in state.replicas for note in replica.status.notes)
    return {
        "name": service.name,
        "namespace": service.namespace,
        "served_name": service.served_name,
        "scale_metric": scaling.metric,
        "scale_target": round(scaling.target, 2) if scaling.objective else scaling.target,
        "objective": describe_objective(state, scaler),
        "min_replicas": service.scaling.min_replicas,
        "max_replicas": service.scaling.max_replicas,
        "ready": len(state.ready),
        "starting": len(state.starting),
        "draining": sum(replica.draining for replica in state.replicas),
        "desired": decision.replicas,
        "needed": decision.needed,
        "running": round(traffic.running),
        "queued": round(traffic.waiting),
        "reason": f"{decision.reason}; {problem}" if problem else decision.reason,
        "problem": problem,
        "keys": None if state.access.keys is None else len({k.digest for k in state.access.keys}),
        "latest_revision": state.traffic_split.latest,
        "rolled_out_revision": state.traffic_split.history.rolled_out,
        "traffic": [
            {"revision": revision, "percent": percent}
            for revision, percent in traffic_shares(state).items()
        ],
        "notes": list(dict.fromkeys([*state.notes, *objective_notes, *replica_notes])),
        "last_start": state.last_start.model_dump() if state.last_start else None,
        "prefetch": state.prefetched._asdict() if state.prefetched else None,
        "replicas": [
            {
                "id": replica.id,
                "revision": replica.revision,
                "url": replica.url,
                "placed": replica.placed,
            }
            | replica.status.model_dump(exclude={"notes", "timings", "siblings_version"})
            for replica in state.replicas
        ],
    }


def describe_gpus(loop: ControlLoop, state: ServiceState) -> dict[str, Any]:
    """Returns the GPUs that a service holds, its wait for more, and when it last gave way."""
    key, now_s = state.service.key, asyncio.get_running_loop().time()
    grant, preemptions = loop.pool.grants.get(key, NO_LIMIT), loop.preemptions.get(key)
    wait = gave_way = None
    if grant.waiting_since_s is not None:
        waited_s = round(now_s - grant.waiting_since_s)
        wait = {"reason": grant.wait_reason, "for": grant.waits_for, "seconds": waited_s}
    if preemptions:
        gave_way = {
            "reason": explain_preemption(preemptions.last),
            "to": preemptions.last.preemptor,
            "seconds_ago": round(now_s - preemptions.last_s),
        }
    return {
        "gpus": state.gpus,
        "waiting_for_gpus": grant.waiting,
        "gpu_wait": wait,
        "gave_way": gave_way,
    }


def _describe_problems(state: ServiceState) -> str:
    problems = [state.access.problem]
    # When a rejected edit closes a service, the problem with its keys already quotes the other.
    if state.problem not in state.access.problem:
        problems.append(state.problem)
    return "; ".join(filter(None, problems))
