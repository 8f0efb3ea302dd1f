"""Words a decision's terms as the reason that users read. The reason accounts for the count."""

import math

from autoscaler.policy.config import PolicyConfig
from autoscaler.policy.decision import Terms
from autoscaler.policy.observation import Observation
from autoscaler.policy.recommend import replicas_for
from autoscaler.policy.stabilize import Rule

_KEPT_BECAUSE: dict[Rule, str] = {
    "missing metrics": "until enough of the load is known",
    "stabilization window": "by the manifest's stabilization window",
    "sudden drop": "in case the load returns",
    "bursts": "since bursts have been returning",
    "scale-down delay": "by the manifest's scale-down delay",
    "retention period": "by the manifest's retention period",
}


def explain(terms: Terms, observation: Observation, config: PolicyConfig) -> str:
    """Returns why the service has the replicas that it has."""
    needed, kept = terms.stabilized
    if needed.rule == "stalled":
        return (
            f"{observation.stalled} of {observation.ready} replicas have stalled, "
            "and more would not mend that"
        )
    reason = _need(terms, observation, config)
    if needed.rule == "forecast":
        reason = (
            f"starting {needed.replicas} for a burst that is due and will need "
            f"{needed.burst_replicas}; {reason}"
        )
    if needed.replicas > observation.scaling.max_replicas:
        return f"at the maximum: {reason}"
    replicas = min(kept.replicas, observation.scaling.max_replicas)
    # For its first seconds, a service without requests cannot rule a load out.
    is_unused = not terms.demand.load and not any(observation.traffic)
    if is_unused and 0 < replicas <= observation.scaling.min_replicas:
        return "at the minimum: idle"
    if max(replicas, needed.replicas + 1) <= observation.scaling.min_replicas:
        return f"at the minimum: {reason}"
    if replicas == needed.replicas:
        return reason
    if kept.rule == "queue":
        return f"keeping {replicas} until the queue is empty; {reason}"
    for_s = math.ceil(kept.for_s)
    return f"keeping {replicas} for {for_s} s more, {_KEPT_BECAUSE[kept.rule]}; {reason}"


def _need(terms: Terms, observation: Observation, config: PolicyConfig) -> str:
    demand, recommendation, _ = terms
    if not recommendation.replicas:
        return "idle"
    reason = _load(terms, observation, config)
    if recommendation.for_backlog > recommendation.for_load:
        reason += (
            f", and {recommendation.for_backlog} to drain a queue of "
            f"{observation.traffic.waiting:.0f} that will be {demand.backlog:.0f} after a start"
        )
    if recommendation.stalled:
        reason += f", and {recommendation.stalled} more in place of the stalled"
    return reason


def _load(terms: Terms, observation: Observation, config: PolicyConfig) -> str:
    """Describes the load by whichever of its figures gives the count."""
    demand, count, scaling = terms.demand, terms.recommendation.for_load, observation.scaling

    def replicas(load: float) -> int:
        return replicas_for(load / demand.per_replica, config)

    unit = "requests/s" if demand.source == "request rate" else "requests at once"
    each = f"a target of {scaling.target:.3g}"
    if demand.per_replica != scaling.target:
        each = f"{demand.per_replica:.3g} each, as replicas are full before the target"
    elif scaling.objective:
        each = f"{scaling.target:.3g} each, for the latency objective"
    load = f"{demand.load:.1f} {unit}"
    if demand.source == "offered load":
        load += f" ({demand.load / demand.service_s:.3g}/s of {demand.service_s:.3g} s each)"
    if count == replicas(demand.load):
        return f"{load} need {count} at {each}"
    confirmed = f"of which the requests so far confirm {count}"
    if count < replicas(demand.low):
        return f"{load} would need {replicas(demand.load)} at {each}, {confirmed}"
    if count > max(1, replicas(demand.high)):
        return f"some of the load cannot be read, and it last needed {count}"
    most = f"{demand.high:.1f} {unit}"
    if demand.low:
        return f"between {demand.low:.1f} and {most} may need {count} at {each}"
    if count < replicas(demand.high):
        return f"up to {most} could need {replicas(demand.high)} at {each}, {confirmed}"
    return f"up to {most} may need {count} at {each}"
