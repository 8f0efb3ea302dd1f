"""Applies the scale-down delay that a manifest asks for, on top of the policy's own rules.

Three waits add up between a drop in load and the removal of a replica:

1. The policy's own (stabilize.py): a hold after a sudden drop, or between bursts. The manifest's
   `autoscaling.knative.dev/window` sets the first, and is a stabilization window too.
2. The scale-down delay (this file), which is zero unless the manifest sets
   `autoscaling.knative.dev/scale-down-delay` (or `scaleDown.stabilizationWindowSeconds` in its
   `autoScaling.behavior`, which despite the name means this delay). It looks at the policy's
   counts, never at the load, and so postpones each step down by a further fixed time.
3. For the last replica only, `autoscaling.knative.dev/scale-to-zero-pod-retention-period` (also
   this file), which is zero by default too.

With a window of 60 s, a delay of 30 s and a retention period of 40 s, a service whose load stops
drops to one replica after 90 s, and to zero after 130 s. None of the three delays a scale-up.
"""

from typing import NamedTuple

from autoscaler.policy.history import Peak
from manifests.spec import Scaling


class Delayed(NamedTuple):
    """The replicas that a manifest's delays keep, and for how much longer."""

    replicas: int
    is_retention: bool = False  # only the retention period keeps the last one
    for_s: float = 0


class ScaleDownDelay:
    """Remembers the policy's recent counts, and postpones their fall."""

    def __init__(self) -> None:
        self._counts, self._any = Peak(), Peak()

    def apply(self, replicas: int, scaling: Scaling, now_s: float) -> Delayed:
        """Records a count, and returns the highest within the manifest's delay."""
        delay_s = scaling.scale_down_delay_s
        last_delay_s = delay_s + scaling.scale_to_zero_delay_s
        if not last_delay_s:
            return Delayed(replicas)
        had_any = self._any.add(min(1, replicas), now_s, last_delay_s)
        if delay_s and (highest := int(self._counts.add(replicas, now_s, delay_s))):
            return Delayed(highest, for_s=self._counts.reached_s + delay_s - now_s)
        if had_any and not replicas:
            return Delayed(1, is_retention=True, for_s=self._any.reached_s + last_delay_s - now_s)
        return Delayed(replicas)
