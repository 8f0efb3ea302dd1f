"""Defines a policy's output."""

from typing import NamedTuple

from autoscaler.policy.demand import Demand
from autoscaler.policy.recommend import Recommendation
from autoscaler.policy.stabilize import Stabilized


class Terms(NamedTuple):
    """What each stage of the policy gave."""

    demand: Demand
    recommendation: Recommendation
    stabilized: Stabilized


class Decision(NamedTuple):
    """A replica count, and the reason for it that users read in logs and in `status`."""

    replicas: int  # those that are worth keeping, the needed ones among them
    reason: str
    only_kept: int = 0  # those that are there in case the load returns
    terms: Terms | None = None  # None where no policy of ours decided

    @property
    def needed(self) -> int:
        """Returns the replicas that the service needs now."""
        return self.replicas - self.only_kept
