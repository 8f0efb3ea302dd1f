"""Tests that usage is counted once, outlives its autoscaler, and stays within its bounds."""

import gzip
import json
import random

import pytest

from autoscaler.fleets.local.usage_files import UsageFiles
from autoscaler.usage.day import MAX_ROWS, OTHER, UsageDay, date_of
from autoscaler.usage.ledger import KEPT_DAYS, Ledger
from autoscaler.usage.summary import gpu_rows, token_rows
from headrace_core.errors import HeadraceError
from serve.protocol import DAY_S, UsageBatch, UsageRow

TODAY = 20_820  # 2027-01-02
NOON_S = (TODAY + 0.5) * DAY_S


@pytest.fixture
def store(tmp_path):
    store = UsageFiles(tmp_path)
    yield store
    store.close()


def batch(number, *days, key="search"):
    return UsageBatch(number, tuple(UsageRow(day, "ns", "chat", key, 1, 10, 4, 5) for day in days))


def days_in(store, today=TODAY):
    return Ledger(store).days(0, today)


async def test_a_batch_that_a_new_leader_reads_again_is_counted_once(store):
    first, second = Ledger(store), Ledger(store)
    await first.add("boot", batch(1, TODAY - 1, TODAY))
    await first.save(TODAY)
    await first.add("boot", batch(2, TODAY))  # it dies before it has stored this one
    for again in (batch(1, TODAY - 1, TODAY), batch(2, TODAY), batch(2, TODAY)):
        await second.add("boot", again)
    await second.add("another boot", batch(1, TODAY))
    await second.save(TODAY)
    rows = await token_rows(days_in(store), by_day=True)
    assert [(row["day"], row["requests"]) for row in rows] == [("2027-01-01", 1), ("2027-01-02", 3)]
    counts = {"requests": 4, "prompt_tokens": 40, "cached_tokens": 16, "completion_tokens": 20}
    assert await token_rows(days_in(store), by_day=False) == [
        {"key": "search", "namespace": "ns", "service": "chat", **counts}
    ]


async def test_days_past_the_retention_are_deleted(store):
    ledger = Ledger(store)
    for number, day in enumerate((TODAY - KEPT_DAYS - 1, TODAY - KEPT_DAYS, TODAY), 1):
        await ledger.add("boot", batch(number, day))
        await ledger.save(day)
    assert sorted(await store.dates()) == [date_of(TODAY - KEPT_DAYS), date_of(TODAY)]


async def test_on_a_cluster_gpu_time_runs_on_without_writes_and_without_a_leader(store):
    store.replicas_outlive_it = True
    ledger = Ledger(store)
    await ledger.hold_gpus({"ns/chat": 2}, NOON_S)
    await ledger.save(TODAY)
    await ledger.hold_gpus({"ns/chat": 2}, NOON_S + 3600)
    assert ledger.is_saved
    ledger = Ledger(store)
    await ledger.hold_gpus({}, NOON_S + 13 * 3600)
    await ledger.save(TODAY + 1)
    rows = await gpu_rows(days_in(store, TODAY + 1), by_day=True, unix_s=NOON_S + DAY_S)
    assert [row["gpu_hours"] for row in rows] == [24, 2]


async def test_under_up_gpu_time_ends_with_a_killed_autoscaler(store):
    ledger = Ledger(store)
    for elapsed_s in (0, 1800):
        await ledger.hold_gpus({"ns/chat": 2}, NOON_S + elapsed_s)
        await ledger.save(TODAY)
    ledger = Ledger(store)
    await ledger.hold_gpus({}, NOON_S + 3 * DAY_S)
    await ledger.save(TODAY + 3)
    rows = await gpu_rows(days_in(store, TODAY + 3), by_day=False, unix_s=NOON_S + 3 * DAY_S)
    assert rows == [{"namespace": "ns", "service": "chat", "gpu_hours": 1}]


def test_a_day_fits_a_config_map_and_one_namespace_cannot_crowd_another_out():
    day, rng = UsageDay(TODAY), random.Random(1)
    names = (rng.randbytes(32).hex() for _ in range(2 * MAX_ROWS))
    day.add("boot", 1, (UsageRow(TODAY, "noisy", "s", name, 1, 999, 0, 99) for name in names))
    day.add("boot", 2, batch(2, TODAY).rows)
    assert day.rows["noisy", OTHER, OTHER][0] == MAX_ROWS
    assert day.rows["ns", "chat", "search"] == [1, 10, 4, 5]
    assert len(day.to_bytes()) < 1 << 20


VERSION_1 = {
    "version": 1,
    "rows": [["ns", "chat", "search", 1, 10, 4, 5]],
    "batches": {"boot": 7},
    "gpu_seconds": {"ns/chat": 60.0},
    "gpus": {"ns/chat": 1},
    "gpus_since_s": NOON_S,
}


def test_version_1_opens_and_is_what_is_written():
    day = UsageDay.from_bytes(TODAY, gzip.compress(json.dumps(VERSION_1).encode()))
    assert json.loads(gzip.decompress(day.to_bytes())) == VERSION_1


@pytest.mark.parametrize("content", [b"damaged", gzip.compress(b'{"version": 2}')], ids=range(2))
async def test_a_day_that_cannot_be_read_is_named_and_not_overwritten(store, content):
    await store.save(date_of(TODAY), content, "")
    ledger = Ledger(store)
    with pytest.raises(HeadraceError, match=r"the usage of 2027-01-02 cannot be read.*delete /"):
        await ledger.add("boot", batch(1, TODAY))
    await ledger.save(TODAY)
    assert (await store.load(date_of(TODAY)))[0] == content


async def test_two_ups_at_once_keep_apart(store, tmp_path):
    await store.save(date_of(TODAY), b"first", "")
    other = UsageFiles(tmp_path)
    assert await other.dates() == []
    other.close()
