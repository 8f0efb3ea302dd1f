"""Holds every tuning number of the latency objective, each with its unit and its reason."""

from dataclasses import dataclass

from headrace_core.backoff import Backoff

# Between writes. The first minutes' learning is stored promptly, and a wavering capacity seldom.
_STORE_BACKOFF = Backoff(first_s=10, max_s=300)


@dataclass(frozen=True)
class ObjectiveConfig:
    # The learner.
    update_every_s: float = 5  # an update costs milliseconds, and a start takes far longer
    min_requests: int = 8  # fewer say too little about the lengths to scale by
    first_fit_wait_s: float = 30  # until then, busy replicas are presumed to carry what they have
    smoothing_s: float = 15  # the policy holds every peak, so a jittery target would cost replicas
    max_probe_ratio: float = 2  # a smaller batch is tried by at most halving the smallest seen
    trusted_batch_ratio: float = 1.2  # of the largest batch seen; a knee may lie just past that
    restored_requests: int = 200  # a stored capacity gives way to a new one over this many

    # The load.
    load_memory_s: float = 120  # for the fleet's size, which must not follow a passing peak
    load_history_s: int = 600  # a longer request is given the load of its last ten minutes
    level_request_times: float = 8  # random arrivals can look level for a few of them
    level_min_s: float = 20  # enough samples for a quantile
    level_quantile: float = 0.75  # of the changes; the rest may be clients that come or go
    level_max_deviations: float = 0.3  # Poisson deviations; at that quantile, chance gives over 1
    level_min_concurrency: float = 0.5  # one client that hardly pauses

    # The requests.
    max_requests: int = 1000  # enough to see the longest 1% of prompts
    shift_requests: int = 40  # the latest this many are compared with the rest
    shift_standard_errors: float = 4  # chance passes this about once a day
    shift_min_log_ratio: float = 0.1  # a shift of under 10% can wait for the average to follow

    # Trends, for which the capacity leaves room, since a replica comes one start after the need.
    trend_standard_errors: float = 2.5  # a false trend costs a replica for a few minutes
    min_trend_samples: int = 40  # with fewer, that standard error is itself too unsure
    rate_trend_s: float = 420  # long enough to show a gentle ramp at a few requests a second
    detection_s: float = 60  # about how long the policy takes to be sure of a small rise
    max_ramp_dispersion: float = 1.5  # of Poisson's variance about the line; more is a burst
    max_rate_growth: float = 1.25  # a steeper ramp is the policy's to meet
    max_prefill_growth: float = 2  # a step in the prompts looks like a trend without end

    # The fit.
    max_fit_load_ratio: float = 1.5  # of the capacity; an engine may be far from linear past that
    min_fit_requests: float = 100  # until it has these, the fit takes any load
    fit_memory_requests: float = 2000  # the cost of a token belongs to the engine, and is steady
    # The shares of a step's time that are presumed where the load has not varied enough to tell:
    # fixed, for each sequence, for prefill, for the KV cache. They overstate the cost of a batch.
    prior_shares: tuple[float, float, float, float] = (0.5, 0.3, 0.1, 0.1)
    prior_requests: float = 0.1  # the presumption's weight; any real variation outweighs it
    row_noise_steps: float = 5  # a span's error is taken as that of this many steps, plus its own

    # The curve of step time over batch size.
    bin_ratio: float = 1.15  # between neighbouring bins; fine enough to place a knee
    bin_memory_requests: float = 100  # averages out the noise of a real engine
    min_bin_requests: float = 2.5  # under three requests, a bin may show one hiccup
    varied_batch_ratio: float = 1.3  # over a narrower range of batches, a slope is mostly noise
    end_slope_ratio: float = 1.25  # the slope at its end is taken over this ratio of batches
    min_step_share: float = 0.02  # of a measured step is left, however much the fit calls prefill

    # The residuals.
    jitter_share: float = 0.03  # of a latency; its spread on a replica that runs nothing else
    group_s: float = 10  # requests that arrive within one such span met the same luck
    max_groups: int = 90  # a quarter of an hour
    min_residuals: int = 300  # are kept however old they are, to have a tail at all
    max_residuals: int = 4000  # bounds the time and the memory that an update takes
    groups_per_outlier: int = 6  # of this many groups the worst may be a burst, and is left out
    max_outlier_groups: int = 2  # a burst may straddle two; more than that is the usual traffic
    prior_residuals: float = 20  # the weight of a logistic tail, which stands in for unseen ones
    level_prior_deviation: float = 0.1  # of that tail in a closed loop, whose batches hardly vary
    min_load_share: float = 0.33  # of the capacity; lighter load says little about the tail there
    max_imbalance: float = 1.25  # the balancer's load bound; a replica further ahead is a leftover
    max_queued_s: float = 0.25  # a request that waited longer came in a batch out of the queue

    # The capacity.
    budget_share: float = 0.6  # of the allowed misses; the rest is for changes in the load
    min_budget_share: float = 0.2  # is left to the load, however many prompts are too long anyway
    min_budget: float = 0.0005  # of requests; no sample of ours can show a smaller share
    headroom: float = 0.04  # of the request rate, for growth that shows as no trend yet
    max_pooled_replicas: float = 8  # a larger fleet's load varies by more than chance
    min_concurrency: float = 0.25  # under this a request nearly always has its replica to itself
    max_queue_share: float = 0.5  # of a request's time; the wait allowed if TTFT has no limit

    # Limits that are out of reach.
    relaxed_ratio: float = 3  # a limit that cannot be met gives way to this multiple of the best
    reachable_margin: float = 1.05  # a limit that clears the best by this is within reach at once
    min_unreachable_misses: int = 3  # so that one long prompt does not condemn the objective
    early_error_share: float = 0.1  # of an idle replica's latency, until the fit has its requests
    extrapolation_error_share: float = 0.25  # of the fall in step time below the batches seen
    max_lone_requests: int = 100  # give an idle replica's cost of prefill; averages out the noise
    max_doubt_s: float = 60  # a dozen estimates that agree are no longer one noisy one

    # The correction, a factor on the request rate. Misses come in rare clusters, so it falls much
    # faster than it rises.
    rise_per_s: float = 0.003 / 60
    max_fall_per_s: float = 0.09 / 60
    min_correction: float = 0.5  # past this, misses have some other cause than the load
    max_correction: float = 1.15  # the prediction is seldom more cautious than this
    near_capacity_share: float = 0.7  # no misses under this load are no sign of spare capacity
    shortage_ratio: float = 1.25  # load over this multiple of the capacity is a lack of replicas
    max_fall_per_shortage: float = 0.04  # one burst may never come again
    min_correction_by_shortage: float = 0.8  # more headroom would not absorb a real burst either
    recovery_s: float = 60  # the requests of a shortage or a cold start still end for this long

    # What is shown and stored.
    attainment_window_s: float = 600
    store_change_ratio: float = 1.1  # a smaller change in capacity is not worth a write
    store_backoff: Backoff = _STORE_BACKOFF


CONFIG = ObjectiveConfig()
