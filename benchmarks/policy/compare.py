"""Judges a case's runs: who wins with the same manifest, and who is cheaper at equal attainment."""

import itertools
import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

from benchmarks.policy.runs import LEVELS, NEARLY, UNTUNED_TARGETS, Result, Sweep

PEERS = ("kpa", "hpa", "ray")


def wins(one: Result, other: Result) -> bool:
    """Returns whether a run is 5% cheaper and no worse, or 3 points better and no dearer."""
    cheaper = one.cost <= 0.95 * other.cost and one.attainment >= other.attainment
    better = one.attainment >= other.attainment + 0.03 and one.cost <= other.cost
    return cheaper or better


def cost_at(sweep: Sweep, level: float) -> float:
    """Returns the least cost of an attainment, or infinity if no run of the sweep reaches it.

    It interpolates between neighbouring targets, so that a near miss is not a cliff.
    """
    results = [sweep[setting] for setting in sorted(sweep)]
    costs = [result.cost for result in results if result.attainment >= level]
    for pair in itertools.pairwise(results):
        under, over = sorted(pair, key=lambda result: result.attainment)
        if under.attainment < level <= over.attainment:
            share = (level - under.attainment) / (over.attainment - under.attainment)
            costs.append(under.cost + share * (over.cost - under.cost))
    return min(costs, default=math.inf)


def best_attainment(sweeps: Iterable[Sweep]) -> float:
    return max(result.attainment for sweep in sweeps for result in sweep.values())


class Case(NamedTuple):
    """Every policy's runs on one draw of a load, with one start time and containerConcurrency."""

    load: str
    kind: str
    start_s: int
    limit: int | None
    seed: int
    sweeps: dict[str, Sweep]  # by policy
    max_cost: float  # of running maxReplicas throughout

    @property
    def peer_sweeps(self) -> list[Sweep]:
        return [self.sweeps[peer] for peer in PEERS]

    def untuned(self, policy: str) -> list[Result]:
        """Returns a policy's runs with the manifests that all policies were given."""
        return [self.sweeps[policy][target] for target in UNTUNED_TARGETS[self.limit]]

    def lost(self) -> list[bool]:
        """Returns, for each of those manifests, whether any peer wins."""
        by_manifest = zip(*map(self.untuned, ("headrace", *PEERS)), strict=True)
        return [any(wins(peer, ours) for peer in peers) for ours, *peers in by_manifest]

    def cost_ratio(self, policy: str, levels: Iterable[float] = LEVELS) -> float:
        """Returns a policy's cost over the best peer's, as a geometric mean over attainments.

        A level that no peer reaches is lowered to just under their best. One that a peer reaches
        and the policy does not costs the policy as much as running maxReplicas throughout.
        """
        reachable = best_attainment(self.peer_sweeps)
        ratios = []
        for level in levels:
            if level > reachable:
                level = reachable - NEARLY
            cost = min(cost_at(self.sweeps[policy], level), self.max_cost)
            ratios.append(cost / min(cost_at(peer, level) for peer in self.peer_sweeps))
        return statistics.geometric_mean(ratios)
