"""Decides how many gateways a cluster should have, from the CPU and memory that they use."""

import math
from collections.abc import Mapping, Set
from typing import Literal, NamedTuple

from autoscaler.policy.history import Peak, Series

# The load is its mean over this span, which is about as long as another takes to start.
_WINDOW_S = 15
_MIN_KNOWN_S = 5  # a shorter history may be nothing but a spike
# Requests are refused once a budget is full, and a single large one takes a good part of it.
_MEMORY_TARGET = 0.5
_MIN_DELAY_S = 0.5  # a window must hold its newest value
_ROUNDING_SLACK = 1e-9

Cause = Literal["cpu", "memory", "minimum", "maximum", "scale_down_delay", "missing_data"]


class GatewayLoad(NamedTuple):
    """What one gateway has reported of itself."""

    cpu_share: float | None  # of the cores that it can use; None without two reports that say
    memory_share: float = 0  # of its memory budget
    requests: float = 0  # running and waiting


class GatewayScaling(NamedTuple):
    """An installation's terms for its gateways."""

    minimum: int
    maximum: int
    cpu_target: float  # the share of its cores that each gateway is meant to use
    scale_down_delay_s: float


class GatewayObservation(NamedTuple):
    """The gateways at one moment, each under a name that it keeps."""

    scaling: GatewayScaling
    size: int  # the count that is asked for now
    staying: Set[str]  # those that have an address and are not leaving
    loads: Mapping[str, GatewayLoad]  # of those that answered, leaving ones included


class GatewayDecision(NamedTuple):
    """A count of gateways, with its cause as a metric's label and in words."""

    replicas: int
    cause: Cause
    reason: str
    cpu: float = 0  # the mean sum of the gateways' shares, as is the next
    memory: float = 0


class _LastReport(NamedTuple):
    cpu_share: float
    memory_share: float
    time_s: float
    known_since_s: float  # no gap between its reports has been as long as the window since


class GatewayPolicy:
    """Gives `ceil(load / target)` within the bounds, at once upwards and after a delay downwards.

    It grows only on load that was reported, and does not shrink while a gateway's is unknown.
    """

    def __init__(self) -> None:
        self._reports: dict[str, _LastReport] = {}
        # Totals, since the gateways' own means would count a load that moves among them twice.
        self._cpu, self._memory = Series(_WINDOW_S), Series(_WINDOW_S)
        self._needed = Peak()
        self._size = 0

    def __call__(self, seen: GatewayObservation, now_s: float) -> GatewayDecision:
        """Makes the next decision. Call it about once a second."""
        scaling, size = seen.scaling, seen.size
        self._record(seen, now_s)
        cpu = memory = 0.0
        if self._cpu.known_s >= _MIN_KNOWN_S:
            cpu, memory = self._cpu.mean(_WINDOW_S), self._memory.mean(_WINDOW_S)
        count, cause, reason = _recommend(cpu, memory, scaling)

        # The delay starts again when the count has grown, by whoever's hand, and after an outage.
        known = {name for name, r in self._reports.items() if now_s - r.known_since_s >= _WINDOW_S}
        is_known = bool(seen.staying) and seen.staying <= known
        needed = count if is_known and size <= self._size else max(count, size)
        self._size = size
        peak = self._needed.add(needed, now_s, max(scaling.scale_down_delay_s, _MIN_DELAY_S))
        if count < size:
            if not is_known or any(self._reports[name].time_s < now_s for name in seen.staying):
                count, cause, reason = size, "missing_data", "not every gateway's load is known"
            elif peak > count:
                count, cause = min(size, int(peak)), "scale_down_delay"
                reason = f"{count} were needed in the last {scaling.scale_down_delay_s:g} s"
        if count <= scaling.minimum:
            count, cause, reason = scaling.minimum, "minimum", f"minGateways is {scaling.minimum}"
        elif count > scaling.maximum:
            count, cause = scaling.maximum, "maximum"
            reason = f"maxGateways is {scaling.maximum}; {reason}"
        return GatewayDecision(count, cause, reason, cpu, memory)

    def _record(self, seen: GatewayObservation, now_s: float) -> None:
        """Adds up the loads. One that is too busy to answer counts with its last for a while.

        A leaving gateway's load counts too, since its clients' next requests go to the others.
        """
        recent = {name: r for name, r in self._reports.items() if now_s - r.time_s < _WINDOW_S}
        self._reports = {name: r for name, r in recent.items() if name in seen.staying}
        for name, (cpu_share, memory_share, _) in seen.loads.items():
            if cpu_share is not None:
                since_s = recent[name].known_since_s if name in recent else now_s
                self._reports[name] = _LastReport(cpu_share, memory_share, now_s, since_s)
        self._cpu.add(sum(report.cpu_share for report in self._reports.values()), now_s)
        self._memory.add(sum(report.memory_share for report in self._reports.values()), now_s)


def least_busy(loads: Mapping[str, GatewayLoad], count: int) -> set[str]:
    """Returns the `count` gateways with the fewest requests to finish, and then the least CPU."""
    order = sorted(loads, key=lambda name: (loads[name].requests, loads[name].cpu_share or 0, name))
    return set(order[:count])


def _recommend(cpu: float, memory: float, scaling: GatewayScaling) -> tuple[int, Cause, str]:
    for_cpu, for_memory = cpu / scaling.cpu_target, memory / _MEMORY_TARGET
    count = math.ceil(max(for_cpu, for_memory) - _ROUNDING_SLACK)
    if for_cpu >= for_memory:
        target = f"at a target of {scaling.cpu_target:.0%} each"
        return count, "cpu", f"together they use {cpu:.0%} of one gateway's CPU, {target}"
    target = f"at a target of {_MEMORY_TARGET:.0%} each"
    return count, "memory", f"together they use {memory:.0%} of one gateway's memory, {target}"
