"""Models other autoscalers' policies, written from their sources, as baselines for Headrace's."""

from collections.abc import Callable

from loadtest.baselines.hpa import Hpa
from loadtest.baselines.kpa import Kpa
from loadtest.baselines.ray import RayServe
from loadtest.simulator.simulation import Baseline

# The choices of `simulate --policy`. Each makes the simulator's `baseline` argument, without which
# Headrace's own scaler decides.
POLICIES: dict[str, Callable[[], Baseline | None]] = {
    "headrace": lambda: None,
    "kpa": Kpa,
    "hpa": Hpa,
    "ray": RayServe,
}
