"""Applies the scale-down delay that a manifest asks for, after the policy has decided.

Three waits add up between a drop in load and the removal of a replica:

1. The stabilization window, which the policy and its reasons call the *hold*. It is part of the
   policy (policy.py) and always applies: the policy recommends fewer replicas only once fewer
   would have carried the load of the whole window. It lasts two start times (10 s to 15 min), or
   the manifest's `autoscaling.knative.dev/window`, and longer if bursts have been seen to return
   (burst_gap.py). A forecast of recurring load may release replicas sooner.
2. The scale-down delay (this file), which is zero unless the manifest sets
   `autoscaling.knative.dev/scale-down-delay` (or `scaleDown.stabilizationWindowSeconds` in its
   `autoScaling.behavior`, which despite the name means this delay). It looks at the policy's
   decisions, never at the load: the replica count is the highest that the policy decided within
   the delay. So it does not replace the hold, but postpones each step down by a further fixed time.
3. For the last replica only, `autoscaling.knative.dev/scale-to-zero-pod-retention-period` (also
   this file), which is zero by default too.

With a window of 60 s, a delay of 30 s and a retention period of 40 s, a service whose load stops
drops to one replica after 90 s, and to zero after 130 s. None of the three delays a scale-up.
"""

from autoscaler.policy.history import Peak
from autoscaler.policy.observation import Decision, Observation


class ScaleDownDelay:
    """Remembers the policy's recent decisions, and postpones those that remove replicas."""

    def __init__(self) -> None:
        self._wanted = Peak()

    def __call__(
        self, decision: Decision, seen: Observation, delay_s: float, now_s: float
    ) -> Decision:
        """Raises `decision` to the most replicas that the policy wanted within `delay_s`.

        It only keeps replicas that the service already has, and never adds one.
        """
        longest_s = delay_s + seen.scaling.scale_to_zero_delay_s
        if not longest_s:
            return decision
        # This is 1 until the retention period of the last replica has passed too.
        last = min(1, self._wanted.add(decision.replicas, now_s, longest_s))
        wanted = self._wanted.within(delay_s) if delay_s else 0
        kept = int(min(max(wanted, last), seen.size, seen.scaling.max_replicas))
        if kept <= decision.replicas:
            return decision
        return Decision(kept, f"holding for the manifest's {delay_s if wanted else longest_s:g} s")
