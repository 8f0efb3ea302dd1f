"""Tests the choice of a replica: least loaded, slow start, outlier ejection and prefix routing."""

from collections import Counter

import pytest
from aiohttp import web

from serve.api.prefixes import prefix_hashes
from serve.gateway.queue import ServiceQueue
from tests.serve.api.test_prefixes import LONG_TEXT, chat
from tests.serve.gateway.queues import enqueue, replicas_of, route


def test_the_least_loaded_replica_is_chosen_and_equals_go_round_robin():
    queue = ServiceQueue(route("ab"), 0)
    requests = enqueue(queue, 4)
    assert replicas_of(requests) == "abab"
    for request in requests[1::2]:
        queue.release(request, 1, completed=True)
    assert replicas_of(enqueue(queue, 4, 1)) == "bbab"


def test_slow_start_leaves_a_backlog_to_a_replica_that_is_ready_seconds_later():
    queue = ServiceQueue(route(starting=2), 0)
    requests = enqueue(queue, 500)
    queue.update(route("a", starting=1), 120)
    assert queue.running == 8
    queue.update(route("ab"), 125)
    queue.dispatch(140)
    assert queue.waiting == 0
    assert replicas_of(requests).count("b") == 250


def test_slow_start_ends_even_while_other_replicas_are_starting():
    queue = ServiceQueue(route(starting=9), 0)
    enqueue(queue, 300)
    queue.update(route("a", starting=8), 100)
    queue.dispatch(125)
    assert (queue.running, queue.waiting) == (256, 44)


def test_a_replica_that_refuses_is_not_sent_the_whole_queue_again():
    queue = ServiceQueue(route("a"), 0)
    for request in enqueue(queue, 200)[10:]:
        queue.requeue(request, 0)
    queue.dispatch(0.5)
    assert 10 < queue.running < 16
    for now_s in range(1, 10):
        queue.dispatch(now_s)
    assert queue.running == 200


def test_an_ejected_replica_is_tried_with_one_request_and_ejected_for_longer_each_time():
    queue = ServiceQueue(route("a"), 0)
    (trial,) = enqueue(queue, 1)
    backend = trial.backend
    for _ in range(10):
        queue.record_failure(backend, 0)
    queue.requeue(trial, 0)
    others = enqueue(queue, 5)
    tried_s = []
    for now_s in range(1, 100):
        queue.dispatch(now_s)
        if trial.backend:
            assert replicas_of(others) == "-----"
            tried_s.append(now_s)
            queue.record_failure(backend, now_s)
            queue.requeue(trial, now_s)
    assert tried_s == [2, 6, 14, 30, 60, 90]


def idle_pick(fields, replica_ids="abcdefgh"):
    """Returns the replica that prefix routing picks for a request while all are idle."""
    queue = ServiceQueue(route(replica_ids), 0)
    return replicas_of(enqueue(queue, 1, prefix_hashes=prefix_hashes(fields)))


def test_a_long_system_prompt_goes_to_one_replica_and_a_short_one_spreads_evenly():
    assert len({idle_pick(chat(LONG_TEXT, f"question {i}")) for i in range(50)}) == 1
    picks = Counter(idle_pick(chat("Be brief.", f"question {i}")) for i in range(800))
    assert len(picks) == 8
    assert max(picks.values()) < 130


def test_gateways_agree_and_a_new_replica_takes_only_its_own_share():
    conversations = [chat("", f"question {i}") for i in range(450)]
    before = [idle_pick(fields) for fields in conversations]
    assert before == [idle_pick(fields, "hgfedcba") for fields in conversations]
    after = [idle_pick(fields, "abcdefghi") for fields in conversations]
    moved_to = [new for old, new in zip(before, after, strict=True) if old != new]
    assert set(moved_to) == {"i"}
    assert len(moved_to) < 70


@pytest.mark.parametrize("replica_ids", ["ab", "abcdefgh"])
def test_a_popular_prefix_overflows_at_the_load_bound_and_leaves_no_replica_idle(replica_ids):
    queue = ServiceQueue(route(replica_ids), 0)
    loads = Counter()
    for number in range(16 * len(replica_ids)):
        hashes = prefix_hashes(chat(LONG_TEXT, f"question {number}"))
        loads[replicas_of(enqueue(queue, 1, prefix_hashes=hashes))] += 1
    assert len(loads) == len(replica_ids)
    assert max(loads.values()) <= 16 * 1.25 + 3


def test_a_short_request_does_not_wait_behind_a_long_prefill_for_its_cache():
    queue = ServiceQueue(route("ab"), 0)
    same_prefix = {"prefix_hashes": (1,), "streams": True}
    (long,) = enqueue(queue, 1, size_bytes=400_000, **same_prefix)
    assert replicas_of(enqueue(queue, 1, **same_prefix)) != replicas_of([long])
    long.prefill_done()
    assert replicas_of(enqueue(queue, 1, **same_prefix)) == replicas_of([long])


@pytest.mark.parametrize(("by_prefix", "replica_count"), [(True, 1), (False, 3)])
async def test_the_gateway_routes_by_prefix_unless_told_not_to(rig, by_prefix, replica_count):
    async def own_address(request):
        return web.json_response(request.host)

    await rig.route_to(own_address, own_address, own_address, by_prefix=by_prefix)
    turns = [chat("", "Hello", *["more"] * count) for count in range(6)]
    used = {(await rig.ask(path="/v1/chat/completions", **fields)).json() for fields in turns}
    assert len(used) == replica_count
