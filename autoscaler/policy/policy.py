"""Decides one service's replica count from its load.

It scales up as soon as there is statistical evidence of more load. It scales down only when fewer
replicas would have carried the load of the whole stabilization window, which this code and its
reasons call the *hold*. A manifest's scale-down delay is a separate, further wait on top of that:
see scale_down_delay.py.
"""

import math
from typing import NamedTuple

from autoscaler.policy.burst_gap import BurstGap
from autoscaler.policy.forecast import LONGEST_PERIOD_S, Forecast
from autoscaler.policy.history import Extremes, Peak, Series
from autoscaler.policy.observation import Decision, Observation
from autoscaler.policy.scale_down_delay import ScaleDownDelay
from autoscaler.policy.service_time import ServiceTime

# The load must clear a boundary by this many standard errors, so that noise changes nothing.
_SURE = 3
# Observed concurrency is only an upper bound on demand, so scaling by it is limited to this many
# times the ready replicas.
_GROWTH_PER_START = 4
_PLAINLY_OVER = 2  # replicas that stay over this many times the target get one more
_LEVEL_SPANS = 4  # over this many, random arrivals vary more than a closed loop whose clients pause
_BLIND_FROM_ZERO = 2  # the most replicas to start from zero while the service time is unknown
_LONGEST_HOLD_S = 900
_MOST_HOLDS = 8  # keeping replicas through a longer gap between bursts costs far more than a start
_LONGEST_S = 1800  # of history
_ROUNDING = 0.01  # of a replica: a load of exactly three replicas is not measured exactly


class _Spans(NamedTuple):
    """The policy's time spans. They follow the start time: seconds on a laptop, minutes on GPUs."""

    window_s: float  # the unit of the spans over which load is averaged
    hold_s: float  # the scale-down stabilization window; a manifest's `window` sets this one
    max_gap_s: float  # the longest gap between bursts through which replicas are kept

    @classmethod
    def after(cls, start_s: float, asked_hold_s: float | None) -> "_Spans":
        """Derives the spans from a replica's start time and the manifest's `window`, if any."""
        hold_s = min(asked_hold_s or max(2 * start_s, 10), _LONGEST_HOLD_S)
        # However slow the start, keeping replicas for two holds is cheaper than restarting them.
        max_gap_s = max(2 * hold_s, min(_MOST_HOLDS * hold_s, _LONGEST_HOLD_S))
        return cls(min(max(start_s / 8, 5), 30), hold_s, max_gap_s)


class _Need(NamedTuple):
    """One estimate of the replicas that the load needs."""

    surely: int = 0  # a lower bound; the policy scales up only if it is over the current size
    best: int = 0  # the count to scale up to
    reason: str = ""


class Policy:
    """Keeps one service's load history and decides its size. Call it about once a second."""

    def __init__(self) -> None:
        self._arrivals, self._completions = Series(_LONGEST_S), Series(_LONGEST_S)
        self._running, self._concurrency = Series(_LONGEST_S), Extremes(_LONGEST_S)
        self._service_time = ServiceTime()
        self._most_arrivals, self._needed, self._busy = Peak(), Peak(), Peak()
        self._burst_gap, self._delay = BurstGap(), ScaleDownDelay()
        self._forecast, self._sizes, self._unforeseen = Forecast(), Peak(), Peak()
        self._ready = -1
        # When it was last called, last lacked load data, and last saw the replicas changing.
        self._last_s = self._unsure_s = self._settled_s = math.nan

    def __call__(self, seen: Observation, now_s: float) -> Decision:
        spans = _Spans.after(seen.start_s, seen.scaling.window_s)
        # The hold has a limit, so the rest of a longer `window` is added to the scale-down delay.
        beyond_hold_s = max(0, (seen.scaling.window_s or 0) - spans.hold_s)
        delay_s = seen.scaling.scale_down_delay_s + beyond_hold_s
        service_s = self._record(seen, now_s, spans)
        decision = self._recommend(seen, spans, service_s, now_s)
        return self._delay(decision, seen, delay_s, now_s)

    def _recommend(
        self, seen: Observation, spans: _Spans, service_s: float, now_s: float
    ) -> Decision:
        """Returns the replica count for the load, before the manifest's scale-down delay."""
        scaling = seen.scaling
        needs = [
            self._offered_load(seen, spans, service_s),
            self._closed_loop_demand(seen, spans, now_s),
        ]
        need = max(needs, key=lambda need: (need.surely > seen.size, need.best))
        growing = need.surely > seen.size and not seen.stalled
        needed = need.best if growing else min(need.best, seen.size)
        # While the replicas are busy, a brief dip in the estimates is not a gap between bursts.
        carried = self._arrivals if scaling.metric == "rps" else self._running
        in_use = _replicas(carried.estimate(spans.window_s).mean, scaling.target)
        surely = max(in_use, *(need.surely for need in needs))
        # The stabilization window: `held` is the most replicas that were needed within it.
        hold_s = max(spans.hold_s, 1.5 * self._burst_gap.longest_s(surely, now_s, spans.max_gap_s))
        held = int(self._needed.add(needed, now_s, hold_s))
        enough, load = self._scale_down_floor(seen, spans, service_s, now_s)

        if period_s := self._forecast.period_s:
            recurs = f"the load recurs every {period_s} s"
            soon, kept = self._forecast_replicas(seen, now_s)
            # Only the need that the forecast missed is held, like any other peak.
            missed = int(self._unforeseen.add(max(0, needed - kept), now_s, hold_s))
            soon, most = max(soon, min(held, soon + missed)), max(kept + missed, in_use, 1)
            if soon > (need.best if growing else seen.size) and not seen.stalled:
                growing, need = True, _Need(soon, soon, f"{recurs}, and is about to rise")
            if not kept <= max(enough, held) <= most:
                enough = held = min(most, max(enough, held, kept))
                load = f"{recurs}, and is expected to need {enough}"

        if growing:
            replicas, reason = need.best, need.reason
        elif seen.stalled:
            replicas, reason = seen.size, "a replica has stalled, and more would not mend that"
        elif enough >= seen.size:
            replicas, reason = seen.size, load
        elif now_s - self._unsure_s < spans.hold_s:
            replicas, reason = seen.size, f"holding until {spans.hold_s:.0f} s of load are known"
        elif held >= seen.size:
            replicas, reason = seen.size, f"holding for {hold_s:.0f} s after the last peak"
        else:
            replicas, reason = max(enough, held), load

        if replicas > scaling.max_replicas:
            return Decision(scaling.max_replicas, f"at the maximum: {reason}")
        stays_at_minimum = seen.size == replicas == scaling.min_replicas
        if replicas < scaling.min_replicas or (stays_at_minimum and enough < seen.size):
            return Decision(scaling.min_replicas, f"at the minimum: {load}")
        return Decision(replicas, reason)

    def _record(self, seen: Observation, now_s: float, spans: _Spans) -> float:
        """Adds an observation to the history, and returns the service time at the target."""
        traffic = seen.traffic
        first = math.isnan(self._last_s)
        elapsed_s = 1.0 if first else now_s - self._last_s
        self._last_s = now_s
        if first or not seen.metrics_complete or elapsed_s > spans.window_s:
            self._unsure_s = now_s
        if seen.ready != self._ready or seen.ready < seen.size:
            self._ready, self._settled_s = seen.ready, now_s
        self._arrivals.add(traffic.arrivals_per_s, now_s)
        self._most_arrivals.add(traffic.arrivals_per_s, now_s, _LONGEST_S)
        self._completions.add(traffic.completions_per_s, now_s)
        self._running.add(traffic.mean_running, now_s)
        self._concurrency.add(traffic.mean_running + traffic.mean_waiting, now_s)
        fill = traffic.mean_running / max(1, seen.ready) / seen.scaling.target
        self._service_time.add(traffic, fill, elapsed_s, memory_s=4 * spans.window_s)
        service_s = self._service_time.at_target_s(now_s, trust_s=20 * spans.hold_s)
        load = traffic.arrivals_per_s
        if seen.scaling.metric != "rps":
            load *= service_s
        self._forecast.add(load, seen.scaling.target, service_s, now_s)
        self._sizes.add(seen.size, now_s, LONGEST_PERIOD_S)
        return service_s

    def _offered_load(self, seen: Observation, spans: _Spans, service_s: float) -> _Need:
        """Estimates the need by Little's law: the arrival rate times the service time.

        The queued requests are added as one-off work, spread over two start times.
        """
        traffic, target = seen.traffic, seen.scaling.target
        # A short span detects a large step quickly, and a long one can confirm a small step.
        rate = sure_rate = 0.0
        ceiling = math.inf
        for span_s in (2 * spans.window_s, 6 * spans.window_s, 20 * spans.window_s, _LONGEST_S):
            mean, error = self._arrivals.estimate(span_s)
            if span_s < 60:  # too few samples for their variance, so assume Poisson arrivals
                error = max(error, math.sqrt(mean / span_s))
            ceiling = min(ceiling, mean)  # load that has since dropped does not count
            if span_s == _LONGEST_S and seen.scaling.metric == "concurrency" and service_s:
                # Over 30 minutes the rate is precise but the service time is not, so the estimate
                # is capped at the concurrency that was observed.
                there = self._running.estimate(span_s).mean + traffic.waiting
                ceiling = min(ceiling, there / service_s)
            low = min(ceiling, mean - _SURE * error)
            if low > sure_rate:
                rate, sure_rate = min(ceiling, mean - error), low
        if seen.scaling.metric == "rps":
            reason = f"{rate:.1f} requests/s at a target of {target:g}"
            return _Need(_replicas(sure_rate, target), _replicas(rate, target), reason)
        backlog = traffic.waiting * service_s / max(2 * seen.start_s, spans.hold_s)
        present = traffic.mean_running + traffic.mean_waiting + traffic.refusals_per_s * service_s
        surely, best = (min(r * service_s + backlog, present) for r in (sure_rate, rate))
        reason = (
            f"{rate:.1f} requests/s of {service_s:.1f} s each and {traffic.waiting:.0f} waiting "
            f"make a load of {best:.1f} at a target of {target:g}"
        )
        return _Need(_replicas(surely, target), _replicas(best, target), reason)

    def _closed_loop_demand(self, seen: Observation, spans: _Spans, now_s: float) -> _Need:
        """Estimates the need from concurrency that the arrival rate cannot explain.

        Clients in a closed loop send a request only when their last one ends, so overload lowers
        their rate, while their concurrency stays level. This also covers scaling from zero, and
        long requests of which none has finished yet.
        """
        traffic, target = seen.traffic, seen.scaling.target
        present = traffic.running + traffic.waiting
        if not present and not traffic.arrivals_per_s:
            return _Need()
        if not seen.ready or seen.scaling.metric == "rps":
            blind = seen.scaling.metric == "concurrency" and not self._service_time.recent_s
            count = min(max(1, _replicas(present, target)), _BLIND_FROM_ZERO if blind else 1)
            return _Need(count, count, f"{present:.0f} request(s) and no replica ready")
        span_s = min(max(self._service_time.recent_s, spans.window_s), 4 * spans.window_s)
        low, high = self._concurrency.within(span_s)
        finished = self._completions.estimate(span_s).mean * span_s
        settled = now_s - self._settled_s >= spans.window_s
        # Random traffic can look level for one span. It counts as a closed loop only if it is also
        # far over the target or at a new peak.
        far_up = low - 2 * math.sqrt(low) > seen.size * target
        unusual = far_up or high + 1 >= self._concurrency.within(60 * spans.window_s)[1]
        level = unusual and self._is_level(span_s, finished) if finished >= 1 else settled
        if not level and self._arrivals.known_s >= _LEVEL_SPANS * span_s:
            lower, higher = self._concurrency.within(_LEVEL_SPANS * span_s)
            level = higher - lower <= max(1, 0.75 * math.sqrt(lower))
            if level:
                low, span_s = lower, _LEVEL_SPANS * span_s
        reason = f"{low:.1f} requests at once for {span_s:.0f} s at a target of {target:g}"
        if not level:
            # Few or uneven arrivals take long to prove a rate, so overloaded replicas add one now.
            if settled and not traffic.waiting and low > _PLAINLY_OVER * seen.size * target:
                return _Need(seen.size + 1, seen.size + 1, reason)
            return _Need()
        count = min(_replicas(min(low, present + 1), target), _GROWTH_PER_START * seen.ready)
        return _Need(count, count, reason)

    def _forecast_replicas(self, seen: Observation, now_s: float) -> tuple[int, int]:
        """Returns the replicas to ask for now by the forecast, and the replicas worth keeping.

        The first are for the peak within one start time. The second look a little further ahead,
        so that no replica is removed only to be started again.
        """
        forecast, target = self._forecast, seen.scaling.target
        mean, error = forecast.peak(now_s, seen.start_s)
        # The maximum of many noisy bins overestimates, so asking for more replicas than the last
        # period had takes stronger evidence.
        again = min(_replicas(mean - error, target), int(self._sizes.within(forecast.period_s)))
        kept = _replicas(forecast.peak(now_s, 1.25 * seen.start_s + 10).mean, target)
        return max(again, _replicas(mean - _SURE * error, target)), kept

    def _scale_down_floor(
        self, seen: Observation, spans: _Spans, service_s: float, now_s: float
    ) -> tuple[int, str]:
        """Returns the fewest replicas that would have carried the last hold's load, and why."""
        traffic, target = seen.traffic, seen.scaling.target
        present = traffic.mean_running + traffic.mean_waiting
        span_s = self._steady_span_s(spans.hold_s)
        rate, error = self._arrivals.estimate(span_s)
        _, busiest = self._concurrency.within(span_s)
        over = f"over {min(span_s, self._arrivals.known_s):.0f} s at a target of {target:g}"
        activity = present + traffic.waiting + traffic.arrivals_per_s
        if not self._busy.add(activity, now_s, spans.hold_s):
            return 0, "idle"
        if seen.scaling.metric == "rps":
            load = min(rate + _SURE * error, self._most_arrivals.within(span_s))
            return max(1, _replicas(load, target)), f"{rate:.1f} requests/s {over}"
        running = self._running.estimate(span_s).mean
        margin = _SURE * error / rate if rate > 1e-6 else 0
        # Fewer replicas mean larger batches, slower requests, and so more of them at once.
        slowdown = max(1.0, service_s / self._service_time.recent_s) if service_s else 1.0
        load = max(min(running * (1 + margin), busiest) * slowdown, present)
        return max(1, _replicas(load, target)), f"{running:.1f} requests at once {over}"

    def _steady_span_s(self, hold_s: float) -> float:
        """Returns the longest recent span with an unchanged arrival rate, to average out noise."""
        span_s = hold_s
        recent, recent_error = self._arrivals.estimate(hold_s)
        if recent * hold_s >= 10 and self._is_level(hold_s, recent * hold_s):
            return hold_s  # a closed loop has no noise to average out
        while (longer_s := min(2 * span_s, _LONGEST_S)) > span_s:
            rate = self._arrivals.estimate(longer_s).mean
            if abs(rate - recent) > _SURE * max(recent_error, math.sqrt(rate / hold_s)):
                break
            span_s = longer_s
        return span_s

    def _is_level(self, span_s: float, requests: float) -> bool:
        """Returns whether concurrency was level over the span, as it is in a closed loop.

        With random arrivals it would vary by about the square root of the number of requests.
        """
        low, high = self._concurrency.within(span_s)
        return self._arrivals.known_s > 2 and high - low <= 1 + 0.1 * min(low, math.sqrt(requests))


def _replicas(load: float, target: float) -> int:
    return max(0, math.ceil(load / target - _ROUNDING))
