"""Reads vLLM's Prometheus metrics: its load for the replica, and the series that are exported."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

_RUNNING = "vllm:num_requests_running"
_WAITING = "vllm:num_requests_waiting"
_PROMPT_TOKENS = "vllm:prompt_tokens"
_GENERATION_TOKENS = "vllm:generation_tokens"
_KV_CACHE_USAGE = "vllm:kv_cache_usage_perc"
_CACHE_CONFIG = "vllm:cache_config_info"
_FINISHED_PROMPT_TOKENS = "vllm:request_prompt_tokens_sum"
_FINISHED_PREFILL_TOKENS = "vllm:request_prefill_kv_computed_tokens_sum"
_FINISHED_OUTPUT_TOKENS = "vllm:request_generation_tokens_sum"
_FIRST_TOKENS = "vllm:time_to_first_token_seconds_count"
_FIRST_TOKEN_SECONDS = "vllm:time_to_first_token_seconds_sum"
_TOTALS = (
    _FINISHED_PROMPT_TOKENS,
    _FINISHED_PREFILL_TOKENS,
    _FINISHED_OUTPUT_TOKENS,
    _FIRST_TOKENS,
    _FIRST_TOKEN_SECONDS,
)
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
    kv_cache_usage: float  # 1 for each engine whose cache is full


class VllmTotals(NamedTuple):
    """Sums over the requests that a vLLM server has had. The tokens are of those that finished."""

    prompt_tokens: float = 0
    cached_tokens: float = 0
    output_tokens: float = 0
    first_tokens: float = 0
    first_token_seconds: float = 0


def parse_totals(text: str) -> VllmTotals | None:
    """Returns a server's totals, or None if its metrics are not vLLM's. Raises `ValueError`."""
    sums: defaultdict[str, float] = defaultdict(float)
    for family in _parse_families(text, _TOTALS):
        sums[family.name] += sum(sample.value for sample in family.samples)
    if _FINISHED_PROMPT_TOKENS not in sums or not math.isfinite(sum(sums.values())):
        return None
    prompt_tokens = sums[_FINISHED_PROMPT_TOKENS]
    return VllmTotals(
        prompt_tokens=prompt_tokens,
        cached_tokens=prompt_tokens - sums.get(_FINISHED_PREFILL_TOKENS, prompt_tokens),
        output_tokens=sums[_FINISHED_OUTPUT_TOKENS],
        first_tokens=sums[_FIRST_TOKENS],
        first_token_seconds=sums[_FIRST_TOKEN_SECONDS],
    )


def parse_kv_cache_tokens(text: str) -> int:
    """Returns the size of the KV caches of all of a server's engines, or 0 if it does not say."""
    families = _parse_families(text, (_CACHE_CONFIG,))
    sizes = (s.labels.get("kv_cache_size_tokens", "") for f in families for s in f.samples)
    return sum(int(size) for size in sizes if re.fullmatch("[0-9]{1,8}", size))


def parse_load(text: str) -> VllmLoad:
    names = [_RUNNING, _WAITING, _PROMPT_TOKENS, _GENERATION_TOKENS, _KV_CACHE_USAGE]
    totals = dict.fromkeys(names, 0.0)
    for family in _parse_families(text, tuple(totals)):
        totals[family.name] += sum(sample.value for sample in family.samples)
    return VllmLoad(
        running=int(totals[_RUNNING]),
        waiting=int(totals[_WAITING]),
        processed_tokens=totals[_PROMPT_TOKENS] + totals[_GENERATION_TOKENS],
        kv_cache_usage=totals[_KV_CACHE_USAGE],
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
