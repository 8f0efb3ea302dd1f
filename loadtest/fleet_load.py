"""Draws the workloads of several services, which share one time origin."""

from collections.abc import Callable, Mapping

from loadtest.workload import Workload
from serve.api.prefixes import stable_hash

# Gives each service's workload for a seed, by the service's key.
FleetLoad = Callable[[int], dict[str, Workload]]


def independent_draws(draws: Mapping[str, Callable[[int], Workload]]) -> FleetLoad:
    """Gives each service a seed of its own, which does not depend on the order of the manifests.

    A single service keeps the seed as it is, so that its load is the same with and without a pool.
    """

    def draw_all(seed: int) -> dict[str, Workload]:
        return {
            key: draw(stable_hash(f"{seed} {key}") if len(draws) > 1 else seed)
            for key, draw in draws.items()
        }

    return draw_all
