"""Models a cluster whose services scale alone: the oldest Pending pod that fits gets free GPUs."""

from collections import Counter
from collections.abc import Mapping

from autoscaler.policy.decision import Decision
from autoscaler.pool.model import Grant
from autoscaler.pool.service_grant import ServiceGrant
from loadtest.simulator.fleet import REVISION, SimulatedFleet


class FirstComeFirstServed:
    """Holds the queue of Pending pods. It knows no priorities, and preempts nothing."""

    def __init__(self, gpus: int) -> None:
        self._gpus = gpus
        self._pending: list[str] = []  # a service's key for each pod, the oldest first

    def allocate(
        self, fleets: Mapping[str, SimulatedFleet], decisions: Mapping[str, Decision]
    ) -> Mapping[str, ServiceGrant]:
        """Returns a grant for each service that has asked for more replicas than it has."""
        missing = +Counter(
            {
                key: decisions[key].replicas - fleet.live_count
                for key, fleet in fleets.items()
                if fleet.gpus_each
            }
        )
        free = self._gpus - sum(len(fleet.replicas) * fleet.gpus_each for fleet in fleets.values())
        queue = [*self._pending, *(missing - Counter(self._pending)).elements()]
        self._pending, placed, seen = [], Counter[str](), Counter[str]()
        for key in queue:
            seen[key] += 1
            if seen[key] > missing[key]:  # a scale-down removes the newest
                continue
            if fleets[key].gpus_each <= free:
                free -= fleets[key].gpus_each
                placed[key] += 1
            else:
                self._pending.append(key)
        return {
            key: ServiceGrant(
                {REVISION: Grant(fleets[key].live_count + placed[key], count - placed[key])}
            )
            for key, count in missing.items()
        }
