"""Reads vLLM's Prometheus metrics: its load for the replica, and the series that are exported."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

_RUNNING = "vllm:num_requests_running"
_WAITING = "vllm:num_requests_waiting"
_PROMPT_TOKENS = "vllm:prompt_tokens"
_GENERATION_TOKENS = "vllm:generation_tokens"
# These are exported a second time, under the names that the native engines use.
_ALIASES = {
    _PROMPT_TOKENS: "headrace_replica_prompt_tokens",
    _GENERATION_TOKENS: "headrace_replica_generated_tokens",
    "vllm:time_to_first_token_seconds": "headrace_replica_time_to_first_token_seconds",
    "vllm:inter_token_latency_seconds": "headrace_replica_time_per_token_seconds",
}


class VllmLoad(NamedTuple):
    """The load of a vLLM server, summed over its data-parallel engines."""

    running: int
    waiting: int
    processed_tokens: float  # prompt and generated tokens since it started


def parse_load(text: str) -> VllmLoad:
    totals = dict.fromkeys([_RUNNING, _WAITING, _PROMPT_TOKENS, _GENERATION_TOKENS], 0.0)
    for family in _parse_families(text, tuple(totals)):
        totals[family.name] += sum(sample.value for sample in family.samples)
    return VllmLoad(
        running=int(totals[_RUNNING]),
        waiting=int(totals[_WAITING]),
        processed_tokens=totals[_PROMPT_TOKENS] + totals[_GENERATION_TOKENS],
    )


def exported_metrics(text: str) -> bytes:
    """Returns the `vllm:` metrics unchanged, followed by the aliases of four of them."""
    return _select_lines(text, ("vllm:",)).encode() + generate_latest(_AliasCollector(text))


class _AliasCollector(Collector):
    def __init__(self, text: str) -> None:
        self._text = text

    def collect(self) -> Iterable[Metric]:
        for family in _parse_families(self._text, tuple(_ALIASES)):
            alias = Metric(_ALIASES[family.name], family.documentation, family.type)
            for sample in family.samples:
                suffix = sample.name.removeprefix(family.name)
                alias.add_sample(alias.name + suffix, sample.labels, sample.value)
            yield alias


def _parse_families(text: str, names: tuple[str, ...]) -> Iterator[Metric]:
    """Parses only the named metric families.

    vLLM sends hundreds of histogram buckets, and the load is read twice a second on the event loop
    that relays the streams, so the other lines are dropped before the parser sees them.
    """
    for family in text_string_to_metric_families(_select_lines(text, names)):
        if family.name in names:
            yield family


def _select_lines(text: str, prefixes: tuple[str, ...]) -> str:
    """Returns the samples and comments of the metrics whose names start with one of `prefixes`."""
    return "".join(
        f"{line}\n"
        for line in text.split("\n")
        if line.removeprefix("# HELP ").removeprefix("# TYPE ").startswith(prefixes)
    )
