"""KServe's addresses of an LLMInferenceService, and the groups that share them."""

import random
from collections import Counter

from manifests.spec import Publication
from serve.gateway.memory_budget import MemoryBudget
from serve.gateway.router import Router
from serve.protocol import ApiKey, RouteTable, token_digest
from tests.serve.gateway.queues import route
from tests.testbed.llm_services import MODEL, addresses
from tests.testbed.rig import echo

PUBLISHED = f"publishers/default/models/{MODEL}"
KEY = {"authorization": "Bearer sk-a"}


async def test_each_address_reaches_the_service_and_asks_for_its_key(rig):
    await rig.route_to(
        echo,
        served_name=MODEL,
        host="demo-kserve-workload-svc",
        publication=Publication(MODEL),
        keys=[ApiKey(digest=token_digest("sk-a"))],
    )
    for prefix, headers in addresses("default"):
        path = f"{prefix}/v1/completions"
        assert (await rig.ask(headers, path, model=MODEL)).status_code == 401
        for model in (MODEL, PUBLISHED, None):
            answer = await rig.ask(headers | KEY, path, model=model)
            assert answer.json()["body"]["model"] == MODEL
        models = await rig.http.get(f"{prefix}/v1/models", headers=headers | KEY)
        assert [card["id"] for card in models.json()["data"]] == [MODEL]
    await rig.until(completions=12)

    assert (await rig.ask(KEY, "/default/other/v1/completions", model=MODEL)).status_code == 404
    unknown = KEY | {"x-gateway-model-name": "publishers/default/models/other"}
    assert (await rig.ask(unknown, model=MODEL)).status_code == 404


async def test_no_namespace_can_take_the_paths_of_the_api(rig):
    thief = route(namespace="v1", name="completions", publication=Publication("x"), failure="no")
    await rig.publish(thief, await rig.route(echo))
    assert (await rig.ask()).status_code == 200


def test_a_group_shares_its_model_name_by_weight():
    def member(name, weight, group="chat", **fields):
        publication = Publication(MODEL, group, weight)
        return route(name=name, served_name=MODEL, publication=publication, **fields)

    routes = [
        member("old", 3),
        member("new", 1),
        member("drained", 0),
        member("failed", 9, failure="it is stopped"),
        member("keyed", 9, keys=[ApiKey(digest="other")]),
        member("apart", 9, group="other"),
        member("thief", 9, namespace="other"),
    ]
    router = Router(10, MemoryBudget(1 << 30))
    router.update(RouteTable(version="1", routes=routes), 0)
    random.seed(1)
    for name in (MODEL, PUBLISHED):
        counts = Counter(router.find("", name).queue.route.name for _ in range(2000))
        assert counts.keys() == {"old", "new"} and 420 < counts["new"] < 580
    assert router.find("", "default/drained").queue.route.name == "drained"


async def test_the_header_of_a_service_that_is_gone_reaches_no_other(rig):
    await rig.route_to(echo)
    assert (await rig.ask()).status_code == 200
    assert (await rig.ask({"x-gateway-model-name": PUBLISHED})).status_code == 404
