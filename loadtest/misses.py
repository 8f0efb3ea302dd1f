"""Says why a simulated service missed its objective with GPUs to spare, and what to change."""

from collections import Counter
from typing import NamedTuple

from loadtest.results import Objective, Outcome, Run
from loadtest.simulator.simulation import SimulationSetup


class Explanation(NamedTuple):
    """What happened to the requests that missed, and what a user can do about it."""

    cause: str
    cure: str


def explain_misses(setup: SimulationSetup, run: Run, objective: Objective) -> Explanation:
    """Returns the most common cause of a run's misses. There must be a miss."""
    causes = Counter(_explain(setup, run, o) for o in run.outcomes if not objective.met_by(o))
    (((cause, cure), count),) = causes.most_common(1)
    return Explanation(f"{count:,} of its {causes.total():,} misses {cause}", cure)


def _explain(setup: SimulationSetup, run: Run, outcome: Outcome) -> Explanation:
    if outcome.failure.startswith("HTTP 400"):
        return Explanation("were longer than its context", "raise the profile's context_tokens")
    second, scaling = int(outcome.at_s), setup.service.scaling
    sample = run.samples[second]
    if not sample.ready:
        return Explanation(
            f"came while it had no ready replica, and a start takes {setup.start_s:g} s",
            "set minReplicas: 1, or allow for a start in its objective",
        )
    if sample.ready >= scaling.max_replicas:
        return Explanation(
            f"came while it was at its maxReplicas of {scaling.max_replicas}", "raise that"
        )
    # The load that a request arrives with shows only in the decision that follows it.
    if max(near.desired for near in run.samples[second : second + 2]) > sample.ready:
        return Explanation(
            f"came while more replicas were starting, which takes {setup.start_s:g} s",
            "raise minReplicas, or lower scaleTarget",
        )
    return Explanation("came while it had all the replicas that it asked for", "lower scaleTarget")
