"""Other autoscalers' policies, written from their sources, to compare ours with."""

from collections.abc import Callable

from autoscaler.policy.policy import Policy
from loadtest.baselines.hpa import Hpa
from loadtest.baselines.kpa import Kpa
from loadtest.baselines.ray import RayServe
from loadtest.simulator.simulation import Decider

POLICIES: dict[str, Callable[[], Decider]] = {
    "headrace": Policy,
    "kpa": Kpa,
    "hpa": Hpa,
    "ray": RayServe,
}
