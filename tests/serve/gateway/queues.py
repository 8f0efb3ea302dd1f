"""Builds routes and requests for the tests that drive a `ServiceQueue` without any I/O."""

from serve.gateway.fair_queue import QueuedRequest
from serve.protocol import Endpoint, Route


def route(replica_ids="", name="demo", **fields):
    """Returns a route with one replica for each letter."""
    endpoints = [Endpoint(id=letter, url="", revision="r", capacity=256) for letter in replica_ids]
    defaults = {
        "namespace": "default",
        "served_name": name,
        "host": f"{name}-predictor",
        "target": 4,
    }
    return Route(name=name, endpoints=endpoints, **defaults | fields)


def enqueue(queue, count, now_s=0, size_bytes=1, **fields):
    requests = [QueuedRequest(size_bytes, **fields) for _ in range(count)]
    for request in requests:
        queue.enqueue(request, now_s)
    return requests


def replicas_of(requests):
    """Returns the letter of each request's replica, or `-` for a request that has none."""
    return "".join(request.backend.endpoint.id if request.backend else "-" for request in requests)
