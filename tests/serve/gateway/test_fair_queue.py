"""Tests priorities, fair queueing, and who is evicted from a full queue."""

import pytest

from serve.gateway.fair_queue import PRIORITY_ORDER
from serve.gateway.queue import QueueFull, ServiceQueue
from tests.serve.gateway.queues import enqueue, replicas_of, route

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


def test_slots_that_are_kept_back_go_only_to_high_priorities():
    queue = ServiceQueue(route("a", hard_limit=4, reserved_slots=1), 0)
    low, high = enqueue(queue, 5, priority=LOW), enqueue(queue, 2, priority=HIGH)
    assert (replicas_of(low), replicas_of(high)) == ("aaa--", "a-")
    for request in (low[0], high[0]):
        queue.release(request, 1, completed=True)
    assert (replicas_of(low[1:]), replicas_of(high[1:])) == ("aa--", "a")


def test_a_replica_keeps_one_slot_for_everybody_whatever_is_kept_back():
    queue = ServiceQueue(route("a", hard_limit=2, reserved_slots=9), 0)
    assert replicas_of(enqueue(queue, 2)) == "a-"
