"""Runs replicas with caches of their own, and tests what they take from each other."""

import threading
from contextlib import contextmanager

import httpx
import pytest

from manifests.names import SIBLING_PORT
from serve.protocol import SIBLINGS_PATH
from serve.replica.siblings.client import KEY_HEADER
from serve.weights.ranges import RANGE_BYTES
from tests.testbed import compiling_vllm, vllm
from tests.testbed.jobs import loopback_only
from tests.testbed.proxy import proxy_to
from tests.testbed.siblings import PULL_ONLY, pods_in, shard

pytestmark = pytest.mark.heavy
FILES = {"config.json": b"{}", "model.safetensors": shard(4 * RANGE_BYTES)}
MODEL_BYTES = sum(map(len, FILES.values()))


@pytest.fixture
def pods(tmp_path):
    with pods_in(tmp_path) as pods:
        yield pods


@pytest.fixture
def store(bucket, monkeypatch):
    """Gives a proxy to a store that has the model at `store.uri`."""
    bucket.put({f"m/{name}": content for name, content in FILES.items()})
    with proxy_to(bucket.server.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{proxy.address}")
        proxy.uri = bucket.uri("m")
        yield proxy


@contextmanager
def held_after(store, passed_bytes):
    """Lets each connection send so much, and the rest only after the block."""
    released = threading.Event()

    def pace():
        sizes = []
        return lambda size: sizes.append(size) or sum(sizes) <= passed_bytes or released.wait()

    store.pace = pace
    try:
        yield
    finally:
        released.set()


def cached(replica):
    (path,) = replica.home.glob("cache/**/models/*/files/model.safetensors")
    return path


def assert_whole(*replicas):
    for replica in replicas:
        assert cached(replica).read_bytes() == FILES["model.safetensors"]


def test_a_replica_takes_from_a_sibling_what_is_sound_and_a_stranger_takes_nothing(pods, store):
    giver = pods.start(store.uri, *PULL_ONLY)
    status = pods.wait_for(giver, lambda s: s.phase == "ready" and s.siblings_version)
    assert status.sibling_bytes == 0
    with cached(giver).open("r+b") as file:
        file.seek(2 * RANGE_BYTES + 5)
        file.write(b"rotten")

    store.bytes_down = 0
    taker = pods.start(store.uri, *PULL_ONLY)
    status = pods.wait_for(taker)
    assert_whole(taker)
    assert RANGE_BYTES < store.bytes_down < 1.1 * RANGE_BYTES
    assert status.sibling_bytes >= 3 * RANGE_BYTES
    assert "do not match their CRC-32" in taker.output

    store.bytes_down = 0
    stranger = pods.start(store.uri, *PULL_ONLY, account="another")
    assert pods.wait_for(stranger).sibling_bytes == 0
    assert store.bytes_down > MODEL_BYTES
    first_range = (
        f"http://{giver.host}:{SIBLING_PORT}/weights/{status.weights_digest}-{RANGE_BYTES}/0"
    )
    for headers in ({}, {KEY_HEADER: pods.key_of(stranger)}):
        assert httpx.get(first_range, headers=headers).status_code == 401
    assert httpx.get(first_range, headers={KEY_HEADER: pods.key_of(taker)}).content == b"{}"
    assert giver.http.put(SIBLINGS_PATH, json={"key": "mine"}).status_code == 401


def test_replicas_that_start_together_outlive_the_one_that_fetches_for_them(pods, store):
    with held_after(store, 1 << 20):
        first = pods.start(store.uri, *PULL_ONLY)
        pods.wait_for(first, lambda status: status.pulled_bytes > 1 << 20)
        others = [pods.start(store.uri, *PULL_ONLY) for _ in range(2)]
        for other in others:
            pods.wait_for(other, lambda status: status.sibling_bytes)  # the config
        first.process.kill()
        first.process.wait()
    statuses = [pods.wait_for(other) for other in others]
    assert_whole(*others)
    assert sum(status.sibling_bytes for status in statuses) > MODEL_BYTES / 2
    assert store.bytes_down < 1.3 * MODEL_BYTES


def test_a_compile_cache_goes_to_a_sibling_with_the_same_flags_alone(pods, store, tmp_path):
    env, hold_file = compiling_vllm.install(tmp_path), tmp_path / "hold"
    hold_file.touch()
    first = pods.start(store.uri, "--engine=vllm", env=env | {"HOLD_FILE": str(hold_file)})
    warming = pods.wait_for(first, lambda status: status.start_times.warm_up_s > 0.3)
    assert warming.phase == "loading"
    hold_file.unlink()
    status = pods.wait_for(first)
    assert status.start_times.pull_s == warming.start_times.pull_s > 0
    assert status.start_times.load_s == warming.start_times.load_s > 0
    assert sum(dict(status.start_times).values()) == pytest.approx(status.start_s, abs=0.2)
    first.wait_until(lambda: "offers" in first.output, "its cache to be offered")

    same = pods.start(store.uri, "--engine=vllm", env=env)
    other = pods.start(store.uri, "--engine=vllm", "--", "--dtype=half", env=env)
    assert pods.wait_for(same).sibling_bytes == pods.wait_for(other).sibling_bytes == MODEL_BYTES
    assert "compiling graph" not in same.output and "compiling kernel" not in same.output
    assert "compiling graph" in first.output and "compiling graph" in other.output
    graphs = [next(r.home.glob("cache/**/graph/code")).read_text() for r in (first, same, other)]
    assert graphs[0] == graphs[1] != graphs[2]


@pytest.mark.slow
def test_a_real_vllm_reuses_the_kernels_that_its_sibling_compiled(tiny_model, tmp_path):
    (cache := tmp_path / "cache").mkdir()
    env = vllm.cpu_build_environment() | {"XDG_CACHE_HOME": str(cache)}
    # As in pods, each has a folder of its own at one path.
    own_cache = "unshare", "--mount", "sh", "-c", f'mount --bind . {cache} && exec "$@"', "sh"
    args = str(tiny_model), "--engine=vllm", "--", "--max-model-len=64"
    with loopback_only(), pods_in(tmp_path) as pods:
        first = pods.start(*args, env=env, launcher=own_cache)
        pods.wait_for(first, lambda status: status.start_times.warm_up_s)
        first.wait_until(lambda: "offers" in first.output, "its cache to be offered")
        second = pods.start(*args, env=env, launcher=own_cache)
        pods.wait_for(second)

    def kernels(replica):
        paths = replica.home.glob("headrace/compiled/**/*.so")
        return {path.relative_to(replica.home): path.stat().st_mtime_ns for path in paths}

    assert kernels(second) == kernels(first) != {}
