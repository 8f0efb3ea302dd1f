"""How each service's requests ended and how soon they began, for Prometheus and the dashboard."""

from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

_BUCKETS_S = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_RECENT_S, _RECENT_SAMPLES = 5, 200
_PREFIX, _LABELS = "headrace_gateway_", ("namespace", "service")


class Outcomes:
    def __init__(self) -> None:
        self.codes = Counter[int]()
        self.retries = Counter[str]()
        self.first_token_counts = [0] * (len(_BUCKETS_S) + 1)
        self.first_token_seconds = 0.0
        self._recent: deque[tuple[float, float]] = deque(maxlen=_RECENT_SAMPLES)

    def note_first_token(self, took_s: float, now_s: float) -> None:
        self.first_token_counts[bisect_left(_BUCKETS_S, took_s)] += 1
        self.first_token_seconds += took_s
        self._recent.append((now_s, took_s))

    def recent_first_tokens(self, now_s: float) -> list[float]:
        while self._recent and self._recent[0][0] < now_s - _RECENT_S:
            self._recent.popleft()
        return [round(took_s, 4) for _, took_s in self._recent]


class OutcomeMetrics(Collector):
    def __init__(self, services: Mapping[str, Outcomes]) -> None:
        self._services = services

    def collect(self) -> Iterator[Metric]:
        codes = CounterMetricFamily(
            _PREFIX + "responses", "Requests, by how they ended.", labels=[*_LABELS, "code"]
        )
        retries = CounterMetricFamily(
            _PREFIX + "retries", "Requests moved off a failed replica.", labels=[*_LABELS, "kind"]
        )
        first_token = HistogramMetricFamily(
            _PREFIX + "time_to_first_token_seconds",
            "From a stream's arrival to its first event.",
            labels=_LABELS,
        )
        bounds = [*(str(float(bound)) for bound in _BUCKETS_S), "+Inf"]
        for key, outcomes in self._services.items():
            labels = key.split("/")
            for code, count in outcomes.codes.items():
                codes.add_metric([*labels, str(code)], count)
            for kind in ("failover", "resume"):
                retries.add_metric([*labels, kind], outcomes.retries[kind])
            buckets = list(zip(bounds, accumulate(outcomes.first_token_counts), strict=True))
            first_token.add_metric(labels, buckets, outcomes.first_token_seconds)
        return iter([codes, retries, first_token])
