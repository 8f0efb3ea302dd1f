"""Holds every number of the scaling policy, each with its unit and its reason.

A replica starts in seconds on a laptop and in minutes on GPUs, so most spans follow the start time.
Where a comment says only what a number does, its value comes from the tuning half of
`benchmarks.policy`.
"""

from dataclasses import dataclass
from typing import NamedTuple


class Span(NamedTuple):
    """A span over which load is averaged, with the standard errors that bound its mean."""

    seconds: float
    errors_below: float
    errors_above: float


@dataclass(frozen=True)
class PolicyConfig:
    """The policy's constants. Users set none of them; the benchmark varies them."""

    # Service time.

    # The mean service time decays by a factor of e over this many completions.
    service_time_requests: float = 300
    # It starts afresh when the mean of this many completions differs from it by this factor.
    shift_requests: float = 60
    shift_factor: float = 1.5
    # The slowdown is a property of the hardware, so it is fitted over many more completions.
    slowdown_requests: float = 3000
    # What each further request in a batch adds, as a share of an empty batch's step. It is a
    # prior, which weighs as much as `assumed_slowdown_requests` completions at twice the batch.
    assumed_slowdown: float = 0.02
    assumed_slowdown_requests: float = 10
    # At most this share of a request's time is put down to its batch, however noisy the fit.
    max_batch_share: float = 0.8
    # The service time until a request has finished: a short answer of an LLM.
    assumed_service_s: float = 4

    # Offered load.

    # A short span shows a large step within seconds, and a long one confirms a small step. Short
    # spans are tested more often, so they need more standard errors. A scale-down needs more than
    # a scale-up, since undoing it takes a start.
    spans: tuple[Span, ...] = tuple(Span(4 * 2**n, 4 - 0.38 * n, 5.1 - 0.2 * n) for n in range(10))
    # A load of exactly three replicas is not measured exactly, so this share of one is ignored.
    rounding_replicas: float = 0.01

    # Closed loops.

    # Concurrency must be level for this long, and for this many completions. Random arrivals
    # would move it by about the square root of their number.
    level_s: float = 8
    level_requests: float = 30
    # Where completions are rare, it must be level for this long, and for this many service times,
    # but for no longer than the last.
    rare_level_s: float = 16
    rare_level_service_times: float = 4
    max_level_s: float = 1000
    # It is level within this many requests, plus this share of the square root.
    level_requests_at_once: float = 0.2
    level_share_of_noise: float = 0.1
    # A full queue is level too, but has more arrivals than this many for each completion.
    max_arrivals_per_completion: float = 1.2
    # A busy machine's readings can waver for half a minute. For this long after a level was last
    # seen, its clients are taken to be there until the concurrency has been lower for `level_s`.
    max_wavering_s: float = 60
    # Evenly paced arrivals are level too, but their concurrency rises when a replica goes. For this
    # long after that, the same level is not taken for a closed loop.
    paced_memory_s: float = 3600
    # Concurrency that is not level is the demand if it stays this many times over the offered load.
    unexplained_factor: float = 2
    # While nothing finishes, it may be one batch of short requests, so the ready replicas grow at
    # most by this factor.
    max_blind_growth: float = 4

    # Backlog.

    # The queue is to be drained within this time plus this share of a start. An added replica
    # costs a whole start, however briefly it then works.
    drain_s: float = 30
    drain_starts: float = 0.2
    # A gateway's queue holds this many requests by default, and refuses the rest.
    max_backlog_requests: float = 1000
    # Replicas are at their limit once a queue has stood for this long, which outlasts slow start.
    standing_queue_s: float = 30
    # Such a limit, as from a full KV cache, depends on the requests, so it is forgotten again.
    limit_memory_s: float = 1800

    # Stabilization.

    # A sudden drop may be a gap between bursts, so it is waited out: for a start and this long,
    # but at most this many starts, and at least `min_hold_s`.
    hold_s: float = 100
    hold_starts: float = 2
    min_hold_s: float = 10
    # A drop is sudden if the need falls to this share within the hold.
    sudden_drop_share: float = 0.35
    # Readings further apart than this have missed some of the load's changes.
    max_reading_gap_s: float = 5

    # Bursts.

    # A dip is a gap between bursts if it lasts this long, and the need falls to this share.
    min_gap_s: float = 30
    gap_share: float = 0.6
    # This many gaps are remembered for each replica, and lengthen its hold for this long.
    remembered_gaps: int = 8
    gap_memory_s: float = 3600
    # The hold is this many times the longest gap, since the next may be longer still.
    hold_gaps: float = 2
    # No gap is waited out that is longer than a start and this long, or than this many starts.
    max_gap_s: float = 1000
    max_gap_starts: float = 30
    # Replicas that wait for a burst need only absorb it until the others have started. Each may
    # fill to this share of its limit, as long as requests slow down by no more than this share,
    # and to at most this many times the target.
    burst_limit_share: float = 0.7
    burst_slowdown: float = 0.15
    burst_targets: float = 4

    # Forecast.

    # Any two gaps may be alike by chance.
    forecast_gaps: int = 3
    # A burst is expected this much sooner than after the shortest gap, and this much later than
    # after the longest: this long, plus this many times the mean spacing of their lengths.
    forecast_margin_s: float = 20
    forecast_margin_spacings: float = 0.35
    # A replica goes only for at least `min_gap_s` and this many times the range of the gaps, or
    # else irregular bursts would risk much to save little.
    forecast_min_saving_ranges: float = 0.5

    def hold_for_s(self, start_s: float) -> float:
        """Returns how long a sudden drop in load is waited out."""
        return max(self.min_hold_s, min(self.hold_starts * start_s, start_s + self.hold_s))

    def max_gap_for_s(self, start_s: float) -> float:
        """Returns the longest gap between bursts through which replicas are kept."""
        return min(self.max_gap_starts * start_s, start_s + self.max_gap_s)
