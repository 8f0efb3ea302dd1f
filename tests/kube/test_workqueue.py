import asyncio
from contextlib import asynccontextmanager

import pytest

from headrace_core.backoff import Backoff
from headrace_core.errors import HeadraceError
from headrace_core.kube.workqueue import WorkQueue

pytestmark = pytest.mark.looptime


@asynccontextmanager
async def running(reconcile, workers=2):
    """Yields a running queue, and a list of the key and the start time of each reconcile."""
    queue, calls = WorkQueue(Backoff(first_s=1, max_s=4)), []
    clock = asyncio.get_running_loop()
    began_s = clock.time()

    async def record(key):
        calls.append((key, round(clock.time() - began_s, 3)))
        return await reconcile(key)

    task = asyncio.create_task(queue.run(record, workers))
    try:
        yield queue, calls
    finally:
        task.cancel()
        await asyncio.wait([task])


async def take_five_seconds(key):
    await asyncio.sleep(5)


async def test_a_key_waits_only_once_and_no_two_workers_have_it():
    async with running(take_five_seconds) as (queue, calls):
        for _ in range(2):
            queue.add("a")
            queue.add("a")
            await asyncio.sleep(1)
        await asyncio.sleep(60)
    assert calls == [("a", 0), ("a", 5)]


async def test_a_key_that_hangs_occupies_only_its_own_worker():
    async def reconcile(key):
        await asyncio.sleep(3600 if key == "hung" else 0.5)

    async with running(reconcile) as (queue, calls):
        for key in ("hung", "a", "b", "c"):
            queue.add(key)
        await asyncio.sleep(60)
    assert calls == [("hung", 0), ("a", 0), ("b", 0.5), ("c", 1)]


async def test_a_failure_is_logged_once_and_retried_with_a_back_off_that_success_resets(caplog):
    succeeds = iter([False, False, False, False, True, False, True])

    async def reconcile(key):
        if not next(succeeds):
            raise HeadraceError("not now")

    async with running(reconcile) as (queue, calls):
        queue.add("a")
        await asyncio.sleep(30)
        assert caplog.messages == ["a: not now"]
        queue.add("a")
        await asyncio.sleep(30)
    assert [time_s for _, time_s in calls] == [0, 1, 3, 7, 11, 30, 31]


async def test_events_do_not_cut_a_back_off_short():
    async def reconcile(key):
        queue.add(key)  # as when a reconcile writes a status and then fails
        await asyncio.sleep(0.25)
        raise HeadraceError("not now")

    async with running(reconcile) as (queue, calls):
        for _ in range(10):
            queue.add("a")
            await asyncio.sleep(0.4)
    assert [time_s for _, time_s in calls] == [0, 1.25, 3.5]


async def test_a_key_is_requeued_when_it_asks_to_be_unless_it_is_added_sooner():
    delays_s = iter([10, 10, None])

    async def reconcile(key):
        return next(delays_s)

    async with running(reconcile) as (queue, calls):
        queue.add("a")
        await asyncio.sleep(13)
        queue.add("a")
        await asyncio.sleep(60)
    assert [time_s for _, time_s in calls] == [0, 10, 13]


async def test_cancelling_the_queue_stops_the_reconciles_in_progress_and_starts_no_others():
    finished = []

    async def reconcile(key):
        await asyncio.sleep(5)
        finished.append(key)

    async with running(reconcile, workers=1) as (queue, calls):
        queue.add("a")
        queue.add("b")
        await asyncio.sleep(1)
    await asyncio.sleep(60)
    assert (calls, finished) == ([("a", 0)], [])


async def hang_if_told(key):
    if key.startswith("hung"):
        await asyncio.sleep(30)
        raise HeadraceError("timed out")


def starts_of(key, calls):
    return [time_s for called, time_s in calls if called == key]


async def test_any_number_of_keys_that_hang_delay_the_others_briefly_and_only_once():
    async with running(hang_if_told, workers=32) as (queue, calls):
        for number in range(100):
            queue.add(f"hung{number}")
        for _ in range(30):
            queue.add("healthy")
            await asyncio.sleep(20)
    first_s, *later_s = starts_of("healthy", calls)
    assert first_s <= 6
    assert later_s == list(range(20, 600, 20))
    assert all(len(starts_of(f"hung{number}", calls)) >= 2 for number in range(100))


async def test_a_key_that_was_slow_once_goes_before_those_that_always_are():
    durations_s = iter([3, 0, 0])

    async def reconcile(key):
        await (asyncio.sleep(next(durations_s)) if key == "once" else hang_if_told(key))

    async with running(reconcile, workers=4) as (queue, calls):
        for number in range(10):
            queue.add(f"hung{number}")
        await asyncio.sleep(1000)
        for _ in range(3):
            queue.add("once")
            await asyncio.sleep(40)
    first_s, second_s, third_s = starts_of("once", calls)
    assert (first_s, third_s) == (1000, 1080) and second_s <= 1070


async def test_a_slow_reconcile_that_gave_way_is_finished_later():
    finished = []

    async def reconcile(key):
        await asyncio.sleep(10)
        finished.append(key)

    async with running(reconcile, workers=1) as (queue, _):
        for key in "abc":
            queue.add(key)
        await asyncio.sleep(60)
    assert sorted(finished) == list("abc")


@pytest.mark.parametrize("how", ["an event", "its result"])
async def test_a_reconcile_that_asks_for_the_next_at_once_does_not_spin(how):
    async def reconcile(key):
        assert len(calls) < 1000, "it spins"
        return queue.add(key) if how == "an event" else 0

    async with running(reconcile) as (queue, calls):
        queue.add("a")
        await asyncio.sleep(10)
    assert 10 < len(calls) <= 101
