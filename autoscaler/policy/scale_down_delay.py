"""The delays that a manifest asks for, on top of whatever the policy decides."""

from autoscaler.policy.history import Peak
from autoscaler.policy.observation import Decision, Observation


class ScaleDownDelay:
    def __init__(self) -> None:
        self._wanted = Peak()

    def __call__(
        self, decision: Decision, seen: Observation, delay_s: float, now_s: float
    ) -> Decision:
        """Keeps replicas that were wanted within `delay_s`. It never adds one."""
        if not (longest_s := delay_s + seen.scaling.last_replica_s):
            return decision
        last = min(1, self._wanted.add(decision.replicas, now_s, longest_s))
        wanted = self._wanted.within(delay_s) if delay_s else 0
        kept = int(min(max(wanted, last), seen.size, seen.scaling.max_replicas))
        if kept <= decision.replicas:
            return decision
        return Decision(kept, f"holding for the manifest's {delay_s if wanted else longest_s:g} s")
