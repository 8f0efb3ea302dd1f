"""Measures the transformers engine's tokens a second: SmolLM2-135M, float32, one thread."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.speed import transformers_serve
from benchmarks.speed.row import Figure, interleave
from tests.testbed import TESTBED, models
from tests.testbed.product import Running, events, replica

CONCURRENCIES = (1, 8, 32)
ANSWER_TOKENS = 64
ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # the other core is for HTTP and for this client


def measure(runs: int, scratch: Path) -> Iterator[Figure]:
    model = models.download_real(TESTBED / "models")
    # Left to itself the peer sizes its cache to most of the machine's memory.
    batching = ["--continuous-batching", "--cb-max-memory-percent=0.2"]
    with (
        transformers_serve.serving(model, *batching, env=ONE_THREAD) as peer,
        replica(model, "--engine=transformers", env=ONE_THREAD) as headrace,
    ):
        rates = {
            "headrace": partial(_tokens_per_s, headrace, "demo"),
            "peer": partial(_tokens_per_s, peer, str(model)),
        }
        for rate in rates.values():
            rate(1)  # the first request pays for what a server sets up lazily
        for requests in CONCURRENCIES:
            samples = interleave(
                runs, {name: partial(rate, requests) for name, rate in rates.items()}
            )
            yield Figure(
                f"{requests} at once",
                "tokens/s",
                samples["headrace"],
                f"{transformers_serve.NAME} --continuous-batching",
                samples["peer"],
            )


def _tokens_per_s(server: Running, model: str, requests: int) -> float:
    """Streams `requests` answers at once, and returns their total rate."""

    def answer_tokens(_: int) -> int:
        # No two prompts are the same, so that none is answered from a cache.
        prompt = f"Write a long story about watermill number {time.time_ns() // 1000 % 100_000}."
        request = {
            "model": model,
            "messages": [{"role": "user", "content": prompt}],
            "max_tokens": ANSWER_TOKENS,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        with server.http.stream("POST", "/v1/chat/completions", json=request) as response:
            chunks = [event for event in events(response.raise_for_status()) if event != "[DONE]"]
        return int(chunks[-1]["usage"]["completion_tokens"])

    began_s = time.monotonic()
    with ThreadPoolExecutor(requests) as users:
        return sum(users.map(answer_tokens, range(requests))) / (time.monotonic() - began_s)
