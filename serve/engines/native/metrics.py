"""Tokens and their latencies."""

from prometheus_client import CollectorRegistry, Counter, Histogram

_BUCKETS_S = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class TokenMetrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens read.")
        self.generated_tokens = self._counter("generated_tokens", "Tokens generated.")
        self.first_token = self._histogram("time_to_first_token", "From request to first token.")
        self.per_token = self._histogram("time_per_token", "Between one token and the next.")

    def _counter(self, name: str, meaning: str) -> Counter:
        return Counter(f"headrace_replica_{name}", meaning, registry=self.registry)

    def _histogram(self, name: str, meaning: str) -> Histogram:
        name = f"headrace_replica_{name}_seconds"
        return Histogram(name, meaning, buckets=_BUCKETS_S, registry=self.registry)
