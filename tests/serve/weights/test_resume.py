"""Tests that a pull outlives outages and kills, and that what it leaves behind is cleared away."""

import os
import signal
import subprocess
import threading
import time
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.speed.pull_resume import interrupted_pull
from headrace_core.errors import BadInput, HeadraceError
from serve.weights import listing, ranges, retry
from serve.weights.fetch import model_weights, open_source, pull
from serve.weights.for_engine.use import EngineUse
from serve.weights.preview import describe_fetch
from serve.weights.retry import retry_delay_s
from serve.weights.source import StoreUnreachable, parse_retry_after_s
from serve.weights.staging import ABANDONED_AFTER_S
from tests.serve.weights.stub_s3 import s3_error
from tests.serve.weights.test_cache import pull_to_cache, put_model
from tests.serve.weights.test_s3 import BIG, contents, ignore_progress
from tests.testbed.product import HEADRACE
from tests.testbed.proxy import Throttle
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.heavy

MODEL = {"config.json": b"{}", "model.safetensors": BIG}


class Interrupted(Exception):
    pass


def into_folder(uri, tmp_path, progress):
    return pull(uri, tmp_path / "out", progress)


def into_cache(uri, tmp_path, progress):
    with model_weights(uri, progress) as weights:
        return weights


@pytest.fixture(params=[into_folder, into_cache])
def fetch(request, tmp_path):
    return lambda uri, progress=ignore_progress: request.param(uri, tmp_path, progress)


def interrupt(fetch, uri):
    """Stops a pull two thirds of the way, and returns how many bytes had arrived."""
    arrived = []

    def progress(done, total):
        if done > 2_000_000:
            arrived.append(done)
            raise Interrupted

    with pytest.raises(Interrupted):
        fetch(uri, progress)
    return arrived[0]


def first_progress(fetch, uri):
    reports = []
    weights = fetch(uri, lambda done, total: reports.append(done))
    return reports[0], contents(weights.folder)


def unfinished(*folders):
    patterns = ("**/partial/*", ".headrace-*")
    return [path for folder in folders for pattern in patterns for path in folder.glob(pattern)]


def test_an_interrupted_pull_goes_on_from_its_last_byte(bucket, fetch, tmp_path, cache_home):
    uri = put_model(bucket, "m", BIG)
    arrived_bytes = interrupt(fetch, uri)
    assert unfinished(tmp_path, cache_home)
    resumed_bytes, files = first_progress(fetch, uri)
    assert files == MODEL and resumed_bytes >= arrived_bytes
    assert not unfinished(tmp_path, cache_home)


def test_ranges_of_another_version_are_not_used(stub, fetch, tmp_path, cache_home):
    """The store gives no hash, so that nothing else could catch a mixture."""
    stub.objects = {"config.json": b"{}", "model.bin": BIG}
    stub.etags["model.bin"] = "first"
    interrupt(fetch, stub.URI)
    stub.objects["model.bin"], stub.etags["model.bin"] = BIG[::-1], "second"
    assert contents(fetch(stub.URI).folder) == stub.objects
    assert not unfinished(tmp_path, cache_home)


def test_ranges_outlive_a_change_to_another_file(stub, fetch, tmp_path, cache_home):
    stub.objects = MODEL | {"gone": b"x"}
    interrupt(fetch, stub.URI)
    stub.objects = MODEL | {"config.json": b"[]", "gone/now a folder": b"y"}
    resumed_bytes, files = first_progress(fetch, stub.URI)
    assert files == stub.objects and resumed_bytes > 1_900_000
    assert not unfinished(tmp_path, cache_home)


def test_a_range_that_did_not_reach_the_disk_is_fetched_again(
    stub, fetch, tmp_path, cache_home, monkeypatch
):
    monkeypatch.setattr(ranges, "RANGE_BYTES", 1_500_000)
    stub.objects, stub.etags = {"config.json": b"{}", "model.bin": BIG}, {"model.bin": "no hash"}
    interrupt(fetch, stub.URI)
    (folder,) = unfinished(tmp_path, cache_home)
    with (folder / "files/model.bin").open("r+b") as file:
        file.write(bytes(100))
    assert contents(fetch(stub.URI).folder) == stub.objects


@pytest.mark.parametrize("kill", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_command_is_resumed_and_leaves_nothing(bucket, proxy, tmp_path, kill):
    uri = put_model(bucket, "m", BIG)
    proxy.faults, proxy.fault_after_bytes = ["stall"], 2_500_000

    def written_bytes():
        paths = tmp_path.glob(".headrace-*/files/model.safetensors")
        return any(path.read_bytes().startswith(BIG[:2_200_000]) for path in paths)

    with subprocess.Popen([*HEADRACE, "pull", uri, tmp_path / "out"]) as process:
        try:
            wait_until(lambda: written_bytes() and not proxy.faults, "the download to stall")
            with pytest.raises(HeadraceError, match=r"another pull into .* is running"):
                pull(uri, tmp_path / "out", ignore_progress)
        finally:
            process.send_signal(kill)
    assert contents(pull(uri, tmp_path / "out", ignore_progress).folder) == MODEL
    assert proxy.bytes_down < 1.2 * len(BIG)
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.slow
def test_five_kills_and_a_minute_s_outage_cost_under_a_tenth(strict_bucket, proxy, tmp_path):
    body = BIG * 60
    strict_bucket.put({"m/model.safetensors": body})
    proxy.pace = partial(Throttle, 1 << 20)
    interrupted_pull(strict_bucket.uri("m"), tmp_path / "out", proxy, len(body), outage_s=60)
    assert contents(tmp_path / "out") == {"model.safetensors": body}
    assert proxy.bytes_down <= 1.1 * len(body)


def test_a_pull_waits_for_a_store_that_restarts(bucket, proxy, tmp_path, monkeypatch):
    monkeypatch.setattr(retry, "BACKOFF", retry.Backoff(0.001, 0.001))
    uri, waits = put_model(bucket, "m", BIG), []
    proxy.faults, proxy.fault_after_bytes = ["close"], 1_500_000
    proxy.on_fault = lambda: setattr(proxy, "is_down", True)

    def on_wait(wait):
        waits.append(wait)
        proxy.is_down = len(waits) < 30

    assert contents(pull(uri, tmp_path / "out", ignore_progress, on_wait=on_wait).folder) == MODEL
    assert f"http://{proxy.address} did not answer" in waits[20].cause and waits[-1] is None
    assert proxy.bytes_down < 1.2 * len(BIG)


def test_a_resumed_pull_waits_for_its_listing_and_a_new_one_does_not(bucket, proxy, tmp_path):
    uri = put_model(bucket, "m", BIG)
    interrupt(lambda uri, progress: pull(uri, tmp_path / "out", progress), uri)
    proxy.is_down = True
    with pytest.raises(StoreUnreachable, match="gave up"):
        pull(uri, tmp_path / "other", ignore_progress)

    def come_back(wait):
        proxy.is_down = False

    assert contents(pull(uri, tmp_path / "out", ignore_progress, on_wait=come_back).folder) == MODEL


@pytest.mark.parametrize("slowed", ["", "model.safetensors"])
def test_slow_down_is_outlasted(stub, fetch, slowed, monkeypatch):
    monkeypatch.setattr(retry, "BACKOFF", retry.Backoff(0.001, 0.001))
    refusals = [s3_error(503, "SlowDown", "Reduce your request rate.")] * 20
    stub.objects, stub.fault = MODEL, lambda name: name == slowed and refusals and refusals.pop()
    assert contents(fetch(stub.URI).folder) == MODEL and not refusals


def test_an_outage_while_a_single_object_is_listed_is_no_wrong_address(stub):
    answers = [s3_error(503, "SlowDown", ""), None]  # the folder of that name is listed first
    stub.fault = lambda name: answers.pop()
    with pytest.raises(StoreUnreachable, match="SlowDown"):
        open_source(f"{stub.URI}/a.gguf").list_files()


def test_a_preview_does_not_wait_minutes_for_a_busy_store(stub):
    refusals = [s3_error(503, "SlowDown", "")]
    stub.objects, stub.fault = MODEL, lambda name: refusals and refusals.pop()
    with pytest.raises(StoreUnreachable, match=r"SlowDown.*gave up"):
        describe_fetch(open_source(stub.URI), EngineUse("vllm"))


def test_retry_after_holds_back_the_other_requests_too():
    waiting = threading.Event()
    retries = retry.Retries(lambda wait: waiting.set())
    answers = [retry.StoreBusy("busy", {"Retry-After": "1"})]

    def refused_once():
        if answers:
            raise answers.pop()

    began_s = time.monotonic()
    thread = threading.Thread(target=retries.call, args=[refused_once])
    thread.start()
    waiting.wait()
    assert retries.call(time.monotonic) >= began_s + 1
    thread.join()


def test_a_wait_past_the_budget_is_refused_at_once_with_the_store_s_reason(stub, fetch):
    refusal = s3_error(503, "SlowDown", "Reduce your request rate.", {"retry-after": "3600"})
    stub.objects, stub.fault = MODEL, lambda name: name and refusal
    with pytest.raises(StoreUnreachable, match=r"Reduce your request rate.* asks for 3600 s more"):
        fetch(stub.URI)


def test_a_caller_can_stop_a_pull_that_is_waiting(stub):
    def stop(wait):
        raise Interrupted

    stub.fault = lambda name: s3_error(503, "SlowDown", "", {"retry-after": "20"})
    with pytest.raises(Interrupted), model_weights(stub.URI, ignore_progress, on_wait=stop):
        pass


def test_a_cached_start_does_not_wait_for_a_store_that_hangs(stub, monkeypatch, caplog):
    stub.objects = MODEL
    cached, released = pull_to_cache(stub.URI), threading.Event()
    monkeypatch.setattr(listing, "CACHED_START_WAIT_S", 0.1)
    stub.fault = lambda name: released.wait() and None
    try:
        assert pull_to_cache(stub.URI) == cached
    finally:
        released.set()
    assert "was not listed within 0.1 s; using the cached copy" in caplog.text


def test_each_choice_of_a_source_s_files_serves_while_it_is_away(stub, monkeypatch):
    stub.objects = {"index": b"a", "a": b"1", "b": b"2", "c": b"3"}

    def start(*names):
        def select(files, source_name, read):
            by_path = {file.path: file for file in files}
            return [
                by_path[name] for name in ("index", *(names or [read(by_path["index"]).decode()]))
            ]

        with model_weights(stub.URI, ignore_progress, lambda *_: None, select=select) as weights:
            return contents(weights.folder), [file.path for file in weights.left_out]

    first, second = start(), start("b")
    assert first == ({"index": b"a", "a": b"1"}, ["b", "c"])
    monkeypatch.setenv("HEADRACE_PULL_PATIENCE", "0")
    stub.fault = lambda name: s3_error(500, "InternalError", "")
    assert (start(), start("b")) == (first, second)
    with pytest.raises(StoreUnreachable):
        start("c")


def test_a_cached_listing_is_never_used_to_read_the_store(stub, monkeypatch):
    stub.objects = MODEL
    folder = pull_to_cache(stub.URI).folder
    monkeypatch.setenv("HEADRACE_PULL_PATIENCE", "0")
    stub.fault = lambda name: s3_error(500, "InternalError", "")

    def evict(files, source_name):
        (folder / "config.json").unlink()

    with (
        pytest.raises(StoreUnreachable, match="InternalError"),
        model_weights(stub.URI, ignore_progress, evict),
    ):
        pass


def test_a_part_that_nobody_resumes_is_removed_after_a_day(bucket, tmp_path, cache_home):
    uri, other = put_model(bucket, "m", BIG), put_model(bucket, "other", b"x")
    own_folder = tmp_path / ".headrace-settings"
    own_folder.mkdir()
    for fetch in (into_folder, into_cache):
        interrupt(lambda uri, progress, fetch=fetch: fetch(uri, tmp_path, progress), uri)

    def left_after_other_pulls():
        pull(other, tmp_path / "other", ignore_progress)
        pull_to_cache(other)
        return unfinished(tmp_path, cache_home)

    folders = left_after_other_pulls()
    assert len(folders) == 3
    for folder in folders:
        for path in (folder, *folder.rglob("*")):
            os.utime(path, (0, time.time() - ABANDONED_AFTER_S - 1))
    assert left_after_other_pulls() == [own_folder]


def test_a_stopped_download_makes_room_before_any_model(bucket, cache_home, monkeypatch):
    monkeypatch.setenv("HEADRACE_CACHE_SIZE", "7M")
    kept = pull_to_cache(put_model(bucket, "kept"))
    interrupt(lambda uri, progress: into_cache(uri, None, progress), put_model(bucket, "stopped"))
    pull_to_cache(put_model(bucket, "new"))
    assert kept.folder.exists() and not unfinished(cache_home)


def test_a_budget_that_is_no_duration_is_named(stub, fetch, monkeypatch):
    monkeypatch.setenv("HEADRACE_PULL_PATIENCE", "long")
    with pytest.raises(BadInput, match="HEADRACE_PULL_PATIENCE"):
        fetch(stub.URI)


@pytest.mark.parametrize(
    ("headers", "wait_s"),
    [
        ({"Retry-After": "7"}, 7),
        ({"retry-after": "Thu, 01 Jan 1970 00:02:00 GMT"}, 20),
        ({"retry-after": "Thu, 01 Jan 1970 00:00:00 GMT"}, 0),
        ({"RateLimit": '"resolvers";r=0;t=271'}, 271),
        ({"RateLimit": '"api";r=12;t=271'}, 0),
        ({"retry-after": "-1"}, 0),
    ],
)
def test_the_wait_that_headers_ask_for(headers, wait_s):
    assert parse_retry_after_s(headers, now_s=100) == wait_s


@given(st.text(), st.text())
def test_no_header_breaks_the_parser(retry_after, rate_limit):
    assert 0 <= parse_retry_after_s({"retry-after": retry_after, "ratelimit": rate_limit}, 0) < 1e12


@given(st.integers(1, 10**6), st.floats(0, 1000), st.floats(-10, 600), st.floats(0, 1))
def test_a_delay_heeds_the_store_and_the_budget(failures, asked_s, left_s, jitter):
    delay_s = retry_delay_s(failures, asked_s, left_s, jitter)
    if delay_s is None:
        assert asked_s > left_s or left_s <= 0
    else:
        assert asked_s <= delay_s <= left_s and delay_s > 0
