"""Exports the gateway's Prometheus metrics: each service's load, and how its requests went."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping

from prometheus_client import Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from serve.api.apis.api import Tokens
from serve.gateway.memory_budget import MemoryBudget
from serve.protocol import LoadCounters, LoadReport

_PREFIX = "headrace_gateway_"
_LABELS = ("namespace", "service")
# Fields of `LoadCounters`, each with its metric's type and help text. `responses` has the failures.
_LOAD_METRICS: dict[str, tuple[type[CounterMetricFamily | GaugeMetricFamily], str]] = {
    "arrivals": (CounterMetricFamily, "Requests that came to the queue."),
    "refusals": (CounterMetricFamily, "Requests that found the queue full."),
    "completions": (CounterMetricFamily, "Requests that were answered."),
    "service_seconds": (CounterMetricFamily, "The run time of the requests that were answered."),
    "running_seconds": (CounterMetricFamily, "Request-seconds on replicas."),
    "waiting_seconds": (CounterMetricFamily, "Request-seconds in the queue."),
    "running": (GaugeMetricFamily, "Requests on replicas now."),
    "waiting": (GaugeMetricFamily, "Requests in the queue now."),
}
_TTFT_METRIC = _PREFIX + "time_to_first_token_seconds"
_TTFT_HELP = "From a stream's arrival to its first event."
_TTFT_BUCKETS_S = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
# The dashboard reads single samples, which are more exact than buckets.
_RECENT_WINDOW_S = 5
_MAX_RECENT_SAMPLES = 200
MAX_KEY_LABELS = 100  # of one service; further names share one label
_OTHER_KEYS = "(other keys)"


class ServiceMetrics:
    """Counts one service's responses and retries, and its times to first token (TTFT).

    These are in no registry, so a deleted service's series go with this object, and the requests
    that end after the deletion cannot bring them back.
    """

    def __init__(self) -> None:
        self.responses = Counter[int]()  # by status code
        self.retries = Counter[str](failover=0, resume=0)
        self.replica_refusals = Counter[str]()  # by reason
        self.answers = Counter[str]()  # by key name
        self.tokens = Counter[tuple[str, str]]()  # by key name and type
        self.limited = Counter[tuple[str, str]]()  # by key name and limit
        self._key_labels: set[str] = set()
        self.ttft = Histogram(_TTFT_METRIC, _TTFT_HELP, buckets=_TTFT_BUCKETS_S, registry=None)
        self._recent_ttfts: deque[tuple[float, float]] = deque(maxlen=_MAX_RECENT_SAMPLES)

    def record_usage(self, key_name: str, tokens: Tokens) -> None:
        label = self._label_of(key_name)
        self.answers[label] += 1
        for kind, count in zip(Tokens._fields, tokens, strict=True):
            self.tokens[label, kind] += count

    def record_limited(self, key_name: str, limit: str) -> None:
        self.limited[self._label_of(key_name), limit] += 1

    def record_ttft(self, ttft_s: float, now_s: float) -> None:
        self.ttft.observe(ttft_s)
        self._recent_ttfts.append((now_s, ttft_s))

    def recent_ttfts_s(self, now_s: float) -> list[float]:
        """Returns the times to first token that were recorded in the last few seconds."""
        while self._recent_ttfts and self._recent_ttfts[0][0] < now_s - _RECENT_WINDOW_S:
            self._recent_ttfts.popleft()
        return [round(ttft_s, 4) for _, ttft_s in self._recent_ttfts]

    def _label_of(self, key_name: str) -> str:
        if len(self._key_labels) < MAX_KEY_LABELS:
            self._key_labels.add(key_name)
        return key_name if key_name in self._key_labels else _OTHER_KEYS


class RequestCollector(Collector):
    """Exports the `ServiceMetrics` of all services, each labelled with its service."""

    def __init__(self, services: Mapping[str, ServiceMetrics]) -> None:
        self._services = services

    def collect(self) -> Iterator[Metric]:
        responses = CounterMetricFamily(
            _PREFIX + "responses", "Requests, by how they ended.", labels=[*_LABELS, "code"]
        )
        retries = CounterMetricFamily(
            _PREFIX + "retries", "Requests moved off a failed replica.", labels=[*_LABELS, "kind"]
        )
        refusals = CounterMetricFamily(
            _PREFIX + "replica_refusals",
            "Attempts that a replica refused or never got.",
            labels=[*_LABELS, "reason"],
        )
        ttft = Metric(_TTFT_METRIC, _TTFT_HELP, "histogram")
        for key, service in self._services.items():
            labels = dict(zip(_LABELS, key.split("/"), strict=True))
            for code, count in service.responses.items():
                responses.add_metric([*labels.values(), str(code)], count)
            for kind, count in service.retries.items():
                retries.add_metric([*labels.values(), kind], count)
            for reason, count in service.replica_refusals.items():
                refusals.add_metric([*labels.values(), reason], count)
            (histogram,) = service.ttft.collect()
            for sample in histogram.samples:
                if not sample.name.endswith("_created"):
                    ttft.add_sample(sample.name, labels | sample.labels, sample.value)
        yield from (responses, retries, refusals, ttft)


class UsageCollector(Collector):
    """Exports what each key name has used of each service, and how often a limit refused it."""

    def __init__(self, services: Mapping[str, ServiceMetrics]) -> None:
        self._services = services

    def collect(self) -> Iterator[Metric]:
        labels = [*_LABELS, "key"]
        answers = CounterMetricFamily(_PREFIX + "key_requests", "Requests answered.", labels=labels)
        tokens = CounterMetricFamily(_PREFIX + "tokens", "Tokens used.", labels=[*labels, "type"])
        limited = CounterMetricFamily(
            _PREFIX + "rate_limited", "Requests past a key's limit.", labels=[*labels, "limit"]
        )
        for service_key, service in self._services.items():
            for name, count in service.answers.items():
                answers.add_metric([*service_key.split("/"), name], count)
            for family, counts in ((tokens, service.tokens), (limited, service.limited)):
                for name_and_kind, count in counts.items():
                    family.add_metric([*service_key.split("/"), *name_and_kind], count)
        yield from (answers, tokens, limited)


class MemoryCollector(Collector):
    """Exports how much of the memory budget is in use."""

    def __init__(self, budget: MemoryBudget) -> None:
        self._budget = budget

    def collect(self) -> Iterator[Metric]:
        budget = self._budget
        used = GaugeMetricFamily(_PREFIX + "memory_bytes", "Reserved now.", labels=["holder"])
        used.add_metric(["connections"], budget.connection_bytes)
        used.add_metric(["keyless"], budget.keyless_bytes)
        used.add_metric(["keyed"], budget.request_bytes - budget.keyless_bytes)
        yield used
        total_bytes = budget.max_connection_bytes + budget.max_request_bytes
        yield GaugeMetricFamily(_PREFIX + "memory_budget_bytes", "For all holders.", total_bytes)
        yield CounterMetricFamily(
            _PREFIX + "memory_evictions", "Turned away for lack of memory.", budget.evictions
        )


class LoadCollector(Collector):
    """Exports a `LoadReport`.

    The autoscaler of release 0.1.0 reads this text by position. Every family must list the same
    services in the same order, with only these labels and no `_created` samples.
    """

    def __init__(self, report: LoadReport) -> None:
        self._report = report

    def collect(self) -> Iterator[Metric]:
        uptime = GaugeMetricFamily(
            _PREFIX + "uptime_seconds", "Since this gateway started.", labels=["boot_id"]
        )
        uptime.add_metric([self._report.boot_id], self._report.uptime_s)
        yield uptime
        yield from _load_families(_PREFIX, self._report.services)
        if self._report.canaries:
            yield from _load_families(_PREFIX + "canary_", self._report.canaries)


def _load_families(prefix: str, loads: Mapping[str, LoadCounters]) -> Iterator[Metric]:
    for field, (family_type, help_text) in _LOAD_METRICS.items():
        family = family_type(prefix + field, help_text, labels=_LABELS)
        for key, load in loads.items():
            family.add_metric(key.split("/"), getattr(load, field))
        yield family
