"""Tests priorities, fair queueing, and who is evicted from a full queue."""

import pytest

from serve.gateway.fair_queue import PRIORITY_ORDER
from serve.gateway.queue import QueueFull, ServiceQueue
from tests.serve.gateway.queues import enqueue, route

HIGH, LOW = PRIORITY_ORDER["high"], PRIORITY_ORDER["low"]


def callers_in_order_served(queue, requests):
    callers = ""
    queue.update(route("a", hard_limit=1), 0)
    while running := [request for request in requests if request.backend]:
        callers += running[0].caller
        queue.release(running[0], 0, completed=True)
    return callers


def test_higher_priorities_go_first_and_within_one_callers_go_round_robin():
    queue = ServiceQueue(route(), 0)
    requests = [
        *enqueue(queue, 2, caller="l", priority=LOW),
        *enqueue(queue, 4, caller="a"),
        *enqueue(queue, 2, caller="b"),
        *enqueue(queue, 1, caller="H", priority=HIGH),
    ]
    assert callers_in_order_served(queue, requests) == "Hababaall"


def test_a_full_queue_evicts_from_the_lowest_priority_and_then_from_the_largest_backlog():
    queue = ServiceQueue(route(), 0, max_waiting=4)
    requests = [
        *enqueue(queue, 1, caller="l", priority=LOW),
        *enqueue(queue, 3, caller="a"),
        *enqueue(queue, 2, caller="b"),
    ]
    with pytest.raises(QueueFull):
        enqueue(queue, 1, caller="b")
    assert queue.load(0).refusals == 3
    assert callers_in_order_served(queue, requests) == "abab"


def test_at_the_bound_in_bytes_the_caller_with_the_most_bytes_is_refused():
    queue = ServiceQueue(route(), 0, max_waiting_bytes=1000)
    requests = enqueue(queue, 50, caller="b") + enqueue(queue, 2, size_bytes=400, caller="a")
    with pytest.raises(QueueFull):
        enqueue(queue, 1, size_bytes=400, caller="a")
    assert all(request.waiting for request in requests)
