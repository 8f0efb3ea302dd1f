"""Tests a service's queue: late binding, its bounds, the canary's share, and its counters."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from serve.gateway.queue import QueueFull, ServiceQueue
from serve.protocol import LoadCounters
from tests.serve.gateway.queues import enqueue, replicas_of, route


def test_requests_are_bound_late_so_new_replicas_take_the_backlog():
    queue = ServiceQueue(route("a", hard_limit=1), 0)
    requests = enqueue(queue, 4)
    assert replicas_of(requests) == "a---"
    queue.update(route("abcd", hard_limit=1), 60)
    assert replicas_of(requests) == "abcd"


def test_a_refused_request_keeps_its_position():
    queue = ServiceQueue(route("a", hard_limit=1), 0)
    requests = enqueue(queue, 2)
    queue.requeue(requests[0], 0)
    assert replicas_of(requests) == "--"
    queue.dispatch(1)
    assert replicas_of(requests) == "a-"


def test_the_queue_is_bounded_and_refusals_count_as_arrivals():
    queue = ServiceQueue(route(), 0, max_waiting=2)
    enqueue(queue, 1)
    with pytest.raises(QueueFull):
        enqueue(queue, 2)
    assert queue.load(10) == LoadCounters(arrivals=3, refusals=1, waiting_seconds=20, waiting=2)


@pytest.mark.parametrize("percent", [0, 1, 30, 100])
def test_a_canary_gets_its_share_and_has_counters_of_its_own(percent):
    both = route("ac", canary_revision="new", canary_percent=percent)
    stable, canary = both.endpoints
    endpoints = (stable, canary.model_copy(update={"revision": "new"}))
    queue = ServiceQueue(both.model_copy(update={"endpoints": endpoints}), 0)
    assert replicas_of(enqueue(queue, 200)).count("c") == 2 * percent
    assert queue.load(1).running_seconds == 200
    assert (queue.canary_load(1) or LoadCounters()).running_seconds == 2 * percent


@pytest.mark.parametrize("canary_revision", ["new", ""], ids=["at 0%", "removed"])
def test_requests_that_wait_for_a_canary_go_elsewhere_when_it_is_withdrawn(canary_revision):
    queue = ServiceQueue(route("a", canary_revision="new", canary_percent=50), 0)
    requests = enqueue(queue, 4)
    assert replicas_of(requests) == "a-a-"
    queue.update(route("a", canary_revision=canary_revision), 1)
    assert replicas_of(requests) == "aaaa"
    canary_load = queue.canary_load(1)
    assert (canary_load.running, canary_load.waiting) == (0, 0)


def test_counters_see_a_request_that_no_sample_would():
    queue = ServiceQueue(route("a"), 0)
    (request,) = enqueue(queue, 1, 0.25)
    queue.release(request, 0.5, completed=True)
    assert queue.load(1) == LoadCounters(
        arrivals=1, completions=1, service_seconds=0.25, running_seconds=0.25
    )


ACTIONS = st.sampled_from(["enqueue", "enqueue", "release", "requeue", "update"])


@given(st.lists(st.tuples(ACTIONS, st.integers(0, 50)), max_size=80))
def test_whatever_happens_the_limit_holds_the_order_is_kept_and_counts_return_to_zero(steps):
    queue, requests = ServiceQueue(route("a", hard_limit=2), 0), []
    for now_s, (action, number) in enumerate(steps):
        were_waiting = [request for request in requests if request.waiting]
        chosen = requests[number % len(requests)] if requests else None
        if action == "enqueue":
            requests += enqueue(queue, 1, now_s)
        elif action == "update":
            queue.update(route("abc"[: number % 4], hard_limit=2), now_s)
        elif action == "release" and chosen:
            requests.remove(chosen)
            queue.release(chosen, now_s, completed=bool(number % 2))
        elif chosen and chosen.backend:
            queue.requeue(chosen, now_s)
        assert all(request.backend.in_flight <= 2 for request in requests if request.backend)
        assert queue.running + queue.waiting == len(requests)
        still_waiting = [request.waiting for request in were_waiting if request in requests]
        assert still_waiting == sorted(still_waiting)  # the oldest left first
    for request in requests:
        queue.release(request, 100, completed=False)
    assert (queue.running, queue.waiting) == (0, 0)
