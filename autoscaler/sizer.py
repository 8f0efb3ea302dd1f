"""Sizes one service: for its whole load, and during a split for each revision's share."""

from collections.abc import Sequence
from dataclasses import replace

from autoscaler.fleet import ServiceState
from autoscaler.lineup import Sizing
from autoscaler.policy.observation import Decision, Traffic
from autoscaler.rollout import Replica, running_size
from autoscaler.scaler import Scaler


class Sizer:
    def __init__(self, first_start_s: float) -> None:
        self.sizing: Sizing | None = None
        self.last_change = Decision(-1, "")  # with the reason that it had then
        # It goes on during a split, so that a promotion or a rollback finds the right size.
        self.whole = Scaler(first_start_s)
        self._first_start_s = first_start_s
        self._shares: tuple[Scaler, Scaler] | None = None

    def decide(
        self, state: ServiceState, traffic: Traffic, canary: Traffic, whole: bool, now_s: float
    ) -> Sizing:
        """`canary` is the part of `traffic` that was meant for the canary."""
        sizing = self._size(state, traffic, canary, whole, now_s)
        if sizing.total.replicas != self.last_change.replicas:
            self.last_change = sizing.total
        return sizing

    def _size(
        self, state: ServiceState, traffic: Traffic, canary: Traffic, whole: bool, now_s: float
    ) -> Sizing:
        decision, lineup = self.whole.decide(state, traffic, whole, now_s), state.lineup
        if not lineup.canary:
            self.sizing, self._shares = Sizing(decision), None
            return self.sizing
        self._shares = self._shares or (Scaler(self._first_start_s), Scaler(self._first_start_s))

        def share(
            scaler: Scaler, revision: str, replicas: Sequence[Replica], low: int, load: Traffic
        ) -> Decision:
            last = scaler.decision if state.steered else None
            scaling = replace(state.service.scaling, min_replicas=low)
            own = replace(
                state,
                service=replace(state.service, scaling=scaling),
                replicas=tuple(replicas),
                size=last.replicas if last else running_size(replicas, revision),
            )
            return scaler.decide(own, load, whole, now_s)

        low = state.service.scaling.min_replicas
        # A canary gets no requests until it works, so no load could bring it its first replica.
        canary_low = min(1, low) if lineup.canary_works else 1
        canaries = [replica for replica in state.replicas if replica.revision == lineup.canary]
        rest = Traffic(*(max(0.0, both - its) for both, its in zip(traffic, canary, strict=True)))
        self.sizing = Sizing(
            decision,
            share(
                self._shares[0], lineup.stable, lineup.stable_replicas(state.replicas), low, rest
            ),
            share(self._shares[1], lineup.canary, canaries, canary_low, canary),
        )
        return self.sizing
