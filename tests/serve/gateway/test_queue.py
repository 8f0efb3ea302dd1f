import pytest
from hypothesis import given
from hypothesis import strategies as st

from serve.api.errors import ApiError
from serve.gateway.fair_queue import PRIORITY_ORDER, QueuedRequest
from serve.gateway.queue import QueueFull, ServiceQueue
from serve.gateway.router import Router
from serve.protocol import Endpoint, LoadCounters, LoadReport, Route, RouteTable


def route(ids="", name="demo", **fields):
    endpoints = [Endpoint(id=id, url="", revision="r", capacity=256) for id in ids]
    defaults = {
        "namespace": "default",
        "served_name": name,
        "host": f"{name}-predictor",
        "target": 4,
    }
    return Route(name=name, endpoints=endpoints, **defaults | fields)


def enqueue(queue, count, now_s=0, size_bytes=1, **fields):
    tickets = [QueuedRequest(size_bytes, lambda: None, **fields) for _ in range(count)]
    for request in tickets:
        queue.enqueue(request, now_s)
    return tickets


def places(tickets):
    return "".join(request.backend.endpoint.id if request.backend else "-" for request in tickets)


def test_the_least_loaded_replica_is_chosen_and_equals_take_turns():
    queue = ServiceQueue(route("ab"), 0)
    first = enqueue(queue, 4)
    assert places(first) == "abab"
    for request in first[1::2]:
        queue.release(request, 1, completed=True)
    assert places(enqueue(queue, 4, 1)) == "bbab"


def test_requests_are_bound_late_so_new_replicas_take_the_backlog():
    queue = ServiceQueue(route("a", hard_limit=1), 0)
    tickets = enqueue(queue, 4)
    assert places(tickets) == "a---"
    queue.update(route("abcd", hard_limit=1), 60)
    assert places(tickets) == "abcd"


def test_the_first_replica_leaves_a_backlog_to_siblings_just_behind_it():
    queue = ServiceQueue(route(starting=2), 0)
    tickets = enqueue(queue, 500)
    queue.update(route("a", starting=1), 120)
    assert queue.running == 8
    queue.update(route("ab"), 125)
    queue.dispatch(140)
    assert queue.waiting == 0
    assert places(tickets).count("b") == 250


def test_no_request_waits_long_beside_a_replica_that_could_run_it():
    queue = ServiceQueue(route(starting=9), 0)
    enqueue(queue, 300)
    queue.update(route("a", starting=8), 100)
    queue.dispatch(125)
    assert (queue.running, queue.waiting) == (256, 44)


def test_a_refused_request_keeps_its_place():
    queue = ServiceQueue(route("a", hard_limit=1), 0)
    tickets = enqueue(queue, 2)
    queue.requeue(tickets[0], 0)
    assert places(tickets) == "--"
    queue.dispatch(1)
    assert places(tickets) == "a-"


def test_a_replica_that_refuses_is_not_sent_the_whole_queue_again():
    queue = ServiceQueue(route("a"), 0)
    for request in enqueue(queue, 200)[10:]:
        queue.requeue(request, 0)
    queue.dispatch(0.5)
    assert 10 < queue.running < 16
    for now_s in range(1, 10):
        queue.dispatch(now_s)
    assert queue.running == 200


def test_the_queue_is_bounded_by_count_and_bytes_and_refusals_count_as_arrivals():
    queue = ServiceQueue(route(), 0, max_waiting=2, max_waiting_bytes=100)
    enqueue(queue, 1)
    with pytest.raises(QueueFull):
        enqueue(queue, 1, size_bytes=100)
    with pytest.raises(QueueFull):
        enqueue(queue, 2)
    assert queue.load(10) == LoadCounters(arrivals=4, refusals=2, waiting_seconds=20, waiting=2)


def order_served(queue, tickets):
    order = []
    queue.update(route("a", hard_limit=1), 0)
    while running := [request for request in tickets if request.backend]:
        order.append(running[0].caller)
        queue.release(running[0], 0, completed=True)
    return "".join(order)


def test_higher_priorities_go_first_and_within_one_keys_take_turns():
    queue = ServiceQueue(route(), 0)
    tickets = enqueue(queue, 2, caller="l", rank=PRIORITY_ORDER["low"]) + enqueue(
        queue, 4, caller="a"
    )
    tickets += enqueue(queue, 2, caller="b") + enqueue(
        queue, 1, caller="H", rank=PRIORITY_ORDER["high"]
    )
    assert order_served(queue, tickets) == "Hababaall"


def test_a_full_queue_makes_room_at_the_cost_of_the_lowest_priority_and_the_longest_line():
    queue = ServiceQueue(route(), 0, max_waiting=4)
    tickets = enqueue(queue, 1, caller="l", rank=PRIORITY_ORDER["low"]) + enqueue(
        queue, 3, caller="a"
    )
    tickets += enqueue(queue, 2, caller="b")
    with pytest.raises(QueueFull):
        enqueue(queue, 1, caller="b")
    assert queue.load(0).refusals == 3
    assert order_served(queue, tickets) == "abab"


def test_at_the_bound_in_bytes_it_is_the_key_with_the_most_bytes_that_is_refused():
    queue = ServiceQueue(route(), 0, max_waiting_bytes=1000)
    small = enqueue(queue, 50, caller="b") + enqueue(queue, 2, size_bytes=400, caller="a")
    with pytest.raises(QueueFull):
        enqueue(queue, 1, size_bytes=400, caller="a")
    assert all(request.waiting for request in small)


def test_a_replica_that_was_taken_out_is_tried_again_and_rests_longer_each_time():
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
            assert places(others) == "-----"
            tried_s.append(now_s)
            queue.record_failure(backend, now_s)
            queue.requeue(trial, now_s)
    assert tried_s == [2, 6, 14, 30, 60, 90]


def with_canary(percent, ids="ac"):
    plain = route(
        ids, canary_revision="new" * bool(percent is not None), canary_percent=percent or 0
    )
    endpoints = [
        e.model_copy(update={"revision": "new" if e.id == "c" else "r"}) for e in plain.endpoints
    ]
    return plain.model_copy(update={"endpoints": endpoints})


@pytest.mark.parametrize("percent", [0, 1, 30, 100])
def test_a_canary_gets_its_share_and_has_counters_of_its_own(percent):
    queue = ServiceQueue(with_canary(percent), 0)
    assert places(enqueue(queue, 200)).count("c") == 2 * percent
    assert queue.load(1).running_seconds == 200
    assert (queue.canary_load(1) or LoadCounters()).running_seconds == 2 * percent


@pytest.mark.parametrize("percent", [0, None])
def test_requests_that_wait_for_a_canary_go_elsewhere_when_it_is_withdrawn(percent):
    queue = ServiceQueue(with_canary(50, "a"), 0)
    tickets = enqueue(queue, 4)
    assert places(tickets) == "a-a-"
    queue.update(with_canary(percent, "a"), 1)
    assert places(tickets) == "aaaa"
    assert queue.canary_load(1)[-2:] == (0, 0)


def test_counters_see_a_request_that_no_sample_would():
    queue = ServiceQueue(route("a"), 0)
    queue.release(*enqueue(queue, 1, 0.25), 0.5, completed=True)
    assert queue.load(1) == LoadCounters(1, 0, 1, service_seconds=0.25, running_seconds=0.25)


@given(st.lists(st.tuples(st.sampled_from("aalpu"), st.integers(0, 50)), max_size=80))
def test_whatever_happens_the_limit_holds_the_order_is_kept_and_counts_return_to_zero(steps):
    queue, tickets = ServiceQueue(route("a", hard_limit=2), 0), []
    for now_s, (action, pick) in enumerate(steps):
        was_waiting = [request for request in tickets if request.waiting]
        if action == "a":
            tickets += enqueue(queue, 1, now_s)
        elif action == "u":
            queue.update(route("abc"[: pick % 4], hard_limit=2), now_s)
        elif tickets and action == "l":
            queue.release(tickets.pop(pick % len(tickets)), now_s, completed=bool(pick % 2))
        elif tickets and (request := tickets[pick % len(tickets)]).backend:
            queue.requeue(request, now_s)
        assert all(request.backend.in_flight <= 2 for request in tickets if request.backend)
        assert queue.running + queue.waiting == len(tickets)
        still = [request.waiting for request in was_waiting if request in tickets]
        assert still == sorted(still)
    for request in tickets:
        queue.release(request, 100, completed=False)
    assert (queue.running, queue.waiting) == (0, 0)


def test_a_request_is_matched_by_host_then_qualified_name_then_served_name():
    router = Router(10)
    routes = [
        route(name="one", served_name="llama"),
        route(name="two", namespace="team", served_name="llama", owns_bare_name=False),
        route(name="one", namespace="team"),
        route(name="thief", served_name="team/two"),
    ]
    router.update(RouteTable(version="1", routes=routes), 0)

    def found(host, model):
        return router.find(host, model).route.name

    assert found("localhost:8080", "llama") == "one"
    assert found("localhost", "team/two") == "two"
    assert found("Two-Predictor.team.svc.cluster.local:80", "llama") == "two"
    assert found("two-predictor.team", None) == "two"
    assert found("two-predictor", "llama") == "two"
    with pytest.raises(ApiError, match="Several namespaces"):
        found("one-predictor", "llama")
    with pytest.raises(ApiError, match="does not exist"):
        found("localhost", "two")


def test_requests_for_a_deleted_service_are_turned_away():
    router = Router(10)
    router.update(RouteTable(version="1", routes=[route()]), 0)
    (request,) = enqueue(router.find("", "demo"), 1)
    router.update(RouteTable(version="2", routes=[]), 1)
    assert request.failure == "it was deleted"


@given(st.lists(st.floats(0, 1e12), min_size=8, max_size=8))
def test_a_load_report_survives_its_text(values):
    report = LoadReport(
        "b00t", 1.5, {"a/b": LoadCounters(*values), "c/d": LoadCounters()}, {"a/b": LoadCounters(1)}
    )
    assert LoadReport.from_text(report.to_text()) == report
