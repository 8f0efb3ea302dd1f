"""Starts eight replicas of 1 GiB together, with separate caches and a store at 16 MiB/s in all.

They are processes on addresses of their own, which pull and load nothing. The giver's time per
token is the transformers engine's, on one core, while the other core reads from it without pause.
"""

import os
import shutil
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx
import psutil

from benchmarks.speed.row import CannotRun, Figure, interleave
from benchmarks.speed.store import MIB, SHARDS, minio_bucket
from manifests.names import SIBLING_PORT
from serve.protocol import TOKEN_HEADER
from serve.replica.siblings.claims import Report
from serve.replica.siblings.client import KEY_HEADER
from serve.weights.ranges import RANGE_BYTES
from tests.testbed import TESTBED, models
from tests.testbed.product import Running, events
from tests.testbed.proxy import Proxy, Throttle, proxy_to
from tests.testbed.siblings import PULL_ONLY, TOKEN, pods_in, shard
from tests.testbed.waiting import wait_until

REPLICAS = 8
SIZE_BYTES = 1 << 30
STORE_MIB_PER_S = 16
ANSWER_TOKENS = 128
READERS = 4  # as many connections as a replica opens to one sibling


class Start(NamedTuple):
    seconds: float  # until the last was ready
    store_bytes: int
    killed_bytes: int  # that the killed replica had read from the store


class TokenTime(NamedTuple):
    wall_ms: float
    cpu_ms: float  # of the whole replica, so its giving counts


def measure(runs: int, scratch: Path) -> Iterator[Figure]:
    if shutil.disk_usage(scratch).free < (REPLICAS + 3) * SIZE_BYTES:
        raise CannotRun(f"it needs {REPLICAS + 3} GiB free in {scratch}")
    if not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2:
        raise CannotRun("it needs Linux and two cores")
    with minio_bucket(scratch) as bucket:
        for number in range(SHARDS):
            bucket.put({f"m/model-{number}.safetensors": shard(SIZE_BYTES // SHARDS, number)})
        with proxy_to(bucket.server.port) as store:
            link = Throttle(STORE_MIB_PER_S * MIB)
            store.pace = lambda: link
            uri, folder = bucket.uri("m"), scratch / "pods"
            starts = interleave(
                runs,
                {
                    "alone": lambda: _start(uri, store, folder, 1),
                    "together": lambda: _start(uri, store, folder, REPLICAS),
                    "killed": lambda: _start(uri, store, folder, REPLICAS, kill=True),
                },
            )
        alone_s = [start.seconds for start in starts["alone"]]
        for name, which in (("together", "eight"), ("killed", "with one killed halfway")):
            copies = [start.store_bytes / SIZE_BYTES for start in starts[name]]
            yield Figure(f"{which}: read from the store", "copies", copies)
            seconds = [start.seconds for start in starts[name]]
            yield Figure(f"{which}: all ready", "s", seconds, "one alone", alone_s)
        yield Figure(
            "read again after the kill",
            "MiB",
            [(start.store_bytes - SIZE_BYTES) / MIB for start in starts["killed"]],
            "read by the killed one",
            [start.killed_bytes / MIB for start in starts["killed"]],
        )
        real = bucket.put_folder("real", models.download_real(TESTBED / "models"))
        yield from _time_per_token(real, scratch / "giver", runs)


def _start(uri: str, store: Proxy, folder: Path, count: int, kill: bool = False) -> Start:
    """Starts replicas. With `kill`, the one that has read most from the store dies halfway."""
    os.sync()  # or this run would pay for what the one before left unwritten
    env, killed_bytes = {"AWS_ENDPOINT_URL": f"http://{store.address}"}, 0
    store.bytes_down, began_s = 0, time.monotonic()
    with pods_in(folder) as pods:
        replicas = [pods.start(uri, *PULL_ONLY, env=env) for _ in range(count)]
        if kill:
            wait_until(lambda: store.bytes_down > SIZE_BYTES / 2, "half of the model")
            from_store = {
                replica: status.pulled_bytes - status.sibling_bytes
                for replica in replicas
                if (status := pods.status(replica))
            }
            victim = max(from_store, key=from_store.__getitem__)
            victim.process.kill()
            replicas.remove(victim)
            killed_bytes = from_store[victim]
        for replica in replicas:
            pods.wait_for(replica)
        seconds = time.monotonic() - began_s
    shutil.rmtree(folder)
    return Start(seconds, store.bytes_down, killed_bytes)


def _time_per_token(uri: str, folder: Path, runs: int) -> Iterator[Figure]:
    cores = os.sched_getaffinity(0)
    givers_core, *other_cores = sorted(cores)
    with pods_in(folder) as pods:
        pinned = ("taskset", "--cpu-list", str(givers_core))
        giver = pods.start(
            uri, "--engine=transformers", env={"OMP_NUM_THREADS": "1"}, launcher=pinned
        )
        status = pods.wait_for(giver, lambda s: s.phase == "ready" and s.siblings_version)
        url = f"http://{giver.host}:{SIBLING_PORT}/weights/{status.weights_digest}-{RANGE_BYTES}"
        key, rates = pods.key_of(giver), []

        def while_giving() -> TokenTime:
            with _reading(url, key) as sizes:
                began_s, token_time = time.monotonic(), _token_time(giver, sizes)
                rates.append(sum(sizes) / MIB / (time.monotonic() - began_s))
            return token_time

        os.sched_setaffinity(0, other_cores)  # the readers' threads inherit it
        try:
            _token_time(giver, [])  # the first request pays for what a server sets up lazily
            samples = interleave(
                3 * runs, {"alone": lambda: _token_time(giver, []), "giving": while_giving}
            )
        finally:
            os.sched_setaffinity(0, cores)
    for name, field in (("time", "wall_ms"), ("CPU time", "cpu_ms")):
        giving, alone = ([getattr(s, field) for s in samples[k]] for k in ("giving", "alone"))
        yield Figure(f"{name} per token while giving", "ms", giving, "alone", alone)
    yield Figure("given meanwhile", "MiB/s", rates)


def _token_time(giver: Running, given_sizes: list[int]) -> TokenTime:
    """Returns an answer's mean time per token. What was given before its first is not counted."""
    process = psutil.Process(giver.process.pid)
    request = {"prompt": "A mill", "max_tokens": ANSWER_TOKENS, "ignore_eos": True, "stream": True}
    with giver.http.stream(
        "POST", "/v1/completions", json=request, headers={TOKEN_HEADER: TOKEN}
    ) as response:
        stream = events(response.raise_for_status())
        next(stream)
        given_sizes.clear()
        began_s, cpu_before_s = time.monotonic(), sum(process.cpu_times()[:2])
        for _ in stream:
            pass
    seconds = time.monotonic() - began_s, sum(process.cpu_times()[:2]) - cpu_before_s
    return TokenTime(*(each_s / (ANSWER_TOKENS - 1) * 1000 for each_s in seconds))


@contextmanager
def _reading(url: str, key: str) -> Iterator[list[int]]:
    """Reads a sibling's ranges over and over, and yields the list of the sizes that arrive."""
    sizes: list[int] = []
    stop = threading.Event()

    def read(numbers: list[int]) -> None:
        while not stop.is_set():
            for number in numbers:
                with http.stream("GET", f"{url}/{number}") as response:
                    for chunk in response.raise_for_status().iter_raw():
                        sizes.append(len(chunk))
                        if stop.is_set():
                            return

    with (
        httpx.Client(headers={KEY_HEADER: key}, timeout=60) as http,
        ThreadPoolExecutor(READERS) as pool,
    ):
        question = Report(boot_id="benchmark", sequence=0).model_dump_json()
        held = list(Report.model_validate_json(http.post(url, content=question).content).held)
        readers = [pool.submit(read, held) for _ in range(READERS)]
        try:
            yield sizes
        finally:
            stop.set()
        for reader in readers:
            reader.result()
