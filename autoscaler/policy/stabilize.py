"""Decides which replicas to keep beyond those that are needed: the third stage of a decision.

Each rule claims a number of replicas, and the largest claim wins. Only the forecast's claim starts
replicas. The others keep those that the service already has.
"""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from autoscaler.policy.bursts import BurstHistory
from autoscaler.policy.config import PolicyConfig
from autoscaler.policy.demand import Demand
from autoscaler.policy.history import Peak
from autoscaler.policy.observation import Observation
from autoscaler.policy.recommend import Recommendation, replicas_for
from autoscaler.policy.scale_down_delay import ScaleDownDelay

Rule = Literal[
    "load",
    "forecast",
    "stalled",
    "missing metrics",
    "queue",
    "stabilization window",
    "sudden drop",
    "bursts",
    "scale-down delay",
    "retention period",
]


class Claim(NamedTuple):
    """A number of replicas, the rule that asks for them, and how much longer it will."""

    replicas: int
    rule: Rule
    for_s: float = 0
    burst_replicas: int = 0  # what the burst needs that these replicas are to absorb


class Stabilized(NamedTuple):
    """The replicas that a service needs now, and those worth keeping, before its bounds."""

    needed: Claim
    kept: Claim  # never fewer than the needed ones


class Stabilizer:
    """Keeps one service's recent recommendations."""

    def __init__(self, config: PolicyConfig) -> None:
        self._config = config
        self._window, self._bursts, self._delay = Peak(), BurstHistory(config), ScaleDownDelay()
        self._last_s = self._unsure_s = -math.inf  # the last call, and the last that lacked data

    def stabilize(
        self,
        recommendation: Recommendation,
        demand: Demand,
        observation: Observation,
        idle_s: float,
        now_s: float,
    ) -> Stabilized:
        """Records a recommendation, and returns the replicas. `idle_s` has seen no request."""
        config, size = self._config, observation.size
        if not observation.metrics_complete or now_s - self._last_s > config.max_reading_gap_s:
            self._unsure_s = now_s
        self._last_s = now_s
        min_replicas = observation.scaling.min_replicas
        for_load = min(recommendation.for_load, observation.scaling.max_replicas)
        self._bursts.record(for_load, observation.start_s, now_s)

        needed = kept = Claim(recommendation.replicas, "load")
        for claim in self._claims(recommendation, demand, observation, idle_s, now_s):
            if claim.rule == "forecast":
                if claim.replicas > needed.replicas:
                    needed = claim
            elif min(claim.replicas, size) > max(kept.replicas, min_replicas):
                kept = claim._replace(replicas=min(claim.replicas, size))
        if recommendation.mostly_stalled:
            needed = kept = Claim(size, "stalled")
        elif needed.replicas >= kept.replicas:
            kept = needed

        replicas, is_last, for_s = self._delay.apply(kept.replicas, observation.scaling, now_s)
        if min(replicas, size) > max(kept.replicas, min_replicas):
            kept = Claim(
                min(replicas, size), "retention period" if is_last else "scale-down delay", for_s
            )
        return Stabilized(needed, kept)

    def _claims(
        self,
        recommendation: Recommendation,
        demand: Demand,
        observation: Observation,
        idle_s: float,
        now_s: float,
    ) -> Iterator[Claim]:
        """Yields what each rule asks for. Of equal claims, the first is the one that users read."""
        config, scaling, start_s = self._config, observation.scaling, observation.start_s
        hold_s = scaling.window_s or config.hold_for_s(start_s)
        # The load is known to have stopped only some time after it did.
        stopped_s = now_s - idle_s if demand.source == "idle" else now_s

        if observation.traffic.waiting:
            yield Claim(observation.size, "queue")

        # A closed loop that has lost clients is level again, and does not come in bursts.
        drop_hold_s = 0 if demand.source == "closed loop" else hold_s
        for claim in self._burst_claims(
            recommendation.for_load, observation, drop_hold_s, stopped_s, now_s
        ):
            replicas = max(1, replicas_for(claim.replicas * demand.burst_share, config))
            yield claim._replace(replicas=replicas, burst_replicas=claim.replicas)

        if scaling.window_s:
            peak = int(self._window.add(recommendation.replicas, now_s, scaling.window_s))
            left_s = min(self._window.reached_s, stopped_s) + scaling.window_s - now_s
            if left_s > 0:
                yield Claim(peak, "stabilization window", left_s)

        if now_s - self._unsure_s < hold_s:
            yield Claim(observation.size, "missing metrics", self._unsure_s + hold_s - now_s)

    def _burst_claims(
        self, for_load: int, observation: Observation, hold_s: float, stopped_s: float, now_s: float
    ) -> Iterator[Claim]:
        """Yields the replicas that a burst which is due needs, and those held for any other."""
        due = held = None
        is_early = False  # a lower replica is not due yet, and no higher one is needed before it
        for number, replica in self._bursts.unneeded():
            gap_s = now_s - replica.unneeded_since_s
            expected = replica.expected if observation.scaling.forecast else None
            if expected and self._bursts.is_between_bursts(number, replica):
                if gap_s < expected.shortest_s - observation.start_s:
                    if gap_s > self._config.min_gap_s:
                        break
                    # So short a gap may be a dip as the burst begins, and overrules no forecast.
                    is_early = True
                elif (left_s := max(expected.longest_s, replica.hold_s) - gap_s) >= 0:
                    due, is_early = Claim(number, "forecast", left_s), False
            elif is_early:
                continue
            elif gap_s < replica.hold_s:
                if due:  # the burst that is due may well be this high
                    due = due._replace(replicas=number)
                else:
                    held = Claim(number, "bursts", replica.hold_s - gap_s)
            elif for_load <= self._config.sudden_drop_share * number:
                left_s = min(replica.unneeded_since_s, stopped_s) + hold_s - now_s
                if left_s > 0:
                    held = Claim(number, "sudden drop", left_s)
        return filter(None, (due, held))
