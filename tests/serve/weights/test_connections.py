"""Tests when a download adds connections."""

import threading
import time
from types import SimpleNamespace

import pytest

from serve.weights import connections
from serve.weights.connections import CpuMeter, has_room_for_more
from serve.weights.fetch import model_weights
from tests.serve.weights.test_s3 import contents, ignore_progress


@pytest.mark.parametrize(
    ("count", "core_share", "machine_percent", "has_room"),
    [
        (2, 0.1, 10, True),
        (64, 0.7, 80, True),
        (2, 0.9, 10, False),
        (4, 0.1, 100, True),
        (8, 0.1, 100, False),
    ],
)
def test_they_grow_until_they_fill_a_core_or_the_machine_is_busy(
    count, core_share, machine_percent, has_room
):
    assert has_room_for_more(count, core_share, machine_percent) == has_room


@pytest.mark.parametrize(("quotas", "core_share"), [([], 0.4), ([4], 0.4), ([4, 0.5], 0.8)])
def test_the_meter_counts_its_own_threads_against_a_core_or_a_lower_limit(
    monkeypatch, quotas, core_share
):
    monkeypatch.setattr(connections, "cgroup_quotas", lambda _: quotas)
    clock = SimpleNamespace(monotonic=lambda: 0, thread_time=lambda: 4)
    monkeypatch.setattr(connections, "time", clock)
    meter = CpuMeter()
    clock.monotonic = lambda: 10
    assert meter.read()[0] == 0
    meter.count_this_thread()
    assert meter.read()[0] == core_share


def test_a_slow_store_gets_more_of_them_while_an_engine_fills_a_core(stub, monkeypatch):
    monkeypatch.setattr(time, "process_time", time.monotonic)
    stub.objects = {f"file-{number}": b"data" for number in range(8)}
    all_asked_for = threading.Event()

    def answer_once_all_are_asked_for(name):
        if name and set(stub.reads) == set(stub.objects):
            all_asked_for.set()
        is_in_time = name not in stub.reads or all_asked_for.wait(60)
        return None if is_in_time else (403, {}, b"")

    stub.fault = answer_once_all_are_asked_for
    with model_weights(stub.URI, ignore_progress, lambda *_: None) as weights:
        assert contents(weights.folder) == stub.objects
