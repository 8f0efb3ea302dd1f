"""Tests that an answered request is freed at once, and not by a later garbage collection."""

import gc

import pytest

from serve.api.request_context import RequestContext
from tests.serve.gateway.replicas import resumable_replica
from tests.testbed.clock import wait_until_true
from tests.testbed.rig import die, echo

pytestmark = pytest.mark.heavy


@pytest.fixture
def requests_in_memory():
    def count():
        return sum(type(item) is RequestContext for item in gc.get_objects())

    gc.collect()
    gc.disable()
    before = count()
    yield lambda: count() - before
    gc.enable()


@pytest.mark.parametrize("case", ["plain", "streamed", "retried", "unknown model"])
async def test_a_request_leaves_no_reference_cycle(rig, requests_in_memory, case):
    handlers = [echo, die] if case == "retried" else [echo]

    async def replica(request):
        return await handlers.pop()(request)

    await rig.route_to(*[resumable_replica() if case == "streamed" else replica] * 2)
    model, status = ("other", 404) if case == "unknown model" else ("demo", 200)
    answer = await rig.ask({"connection": "close"}, model=model, stream=case == "streamed")
    assert answer.status_code == status
    await wait_until_true(lambda: requests_in_memory() <= 0, "the request to be freed")
