"""Routing by prompt prefix."""

from collections import Counter

import pytest
from aiohttp import web
from hypothesis import given
from hypothesis import strategies as st

from serve.api.prefixes import prefix_hashes
from serve.gateway.queue import ServiceQueue
from serve.protocol import ApiKey, token_digest
from tests.serve.gateway.test_queue import enqueue, places, route
from tests.testbed.rig import echo

LONG = "You are the keeper of the mill. " * 40


def chat(system, *turns):
    said = [{"role": ["user", "assistant"][i % 2], "content": text} for i, text in enumerate(turns)]
    return {"messages": [{"role": "system", "content": system}, *said]}


def home(fields, ids="abcdefgh"):
    return places(enqueue(ServiceQueue(route(ids), 0), 1, prefix_hashes=prefix_hashes(fields)))


@pytest.mark.parametrize("system", ["Be brief.", LONG])
def test_the_turns_of_a_conversation_hash_alike(system):
    first = prefix_hashes(chat(system, "Hello"))
    assert prefix_hashes(chat(system, "Hello", "Hi.", "More")) == first
    assert prefix_hashes(chat(system, "Other"))[-1] != first[-1]
    assert prefix_hashes(chat(system, "Hello") | {"cache_salt": "x"})[0] != first[0]


def test_a_prompt_that_grows_hashes_alike_and_a_short_one_has_no_home():
    assert prefix_hashes({"prompt": LONG * 4}) == prefix_hashes({"prompt": LONG * 4 + "more"}) != ()
    assert prefix_hashes({"prompt": "Hello"}) == ()


def test_a_long_system_prompt_has_one_home_and_a_short_one_spreads_evenly():
    assert len({home(chat(LONG, f"question {i}")) for i in range(50)}) == 1
    homes = Counter(home(chat("Be brief.", f"question {i}")) for i in range(800))
    assert len(homes) == 8 and max(homes.values()) < 130


def test_gateways_agree_and_a_new_replica_takes_only_its_own_share():
    conversations = [chat("", f"question {i}") for i in range(450)]
    before = [home(fields) for fields in conversations]
    assert before == [home(fields, "hgfedcba") for fields in conversations]
    after = [home(fields, "abcdefghi") for fields in conversations]
    moved = [new for old, new in zip(before, after, strict=True) if old != new]
    assert set(moved) == {"i"} and len(moved) < 70


@pytest.mark.parametrize("ids", ["ab", "abcdefgh"])
def test_a_popular_prefix_overflows_and_leaves_no_replica_idle(ids):
    queue = ServiceQueue(route(ids), 0)
    hashes = (prefix_hashes(chat(LONG, f"question {i}")) for i in range(16 * len(ids)))
    loads = Counter(places(enqueue(queue, 1, prefix_hashes=h)) for h in hashes)
    assert len(loads) == len(ids) and max(loads.values()) <= 16 * 1.25 + 3


def test_a_short_request_does_not_wait_at_home_behind_a_long_prompt():
    queue, alike = ServiceQueue(route("ab"), 0), {"prefix_hashes": (1,), "streams": True}
    (long,) = enqueue(queue, 1, size_bytes=400_000, **alike)
    assert places(enqueue(queue, 1, **alike)) != places([long])
    long.prefill_done()
    assert places(enqueue(queue, 1, **alike)) == places([long])


NAMES = st.sampled_from(["messages", "input", "prompt", "tools", "role", "content", "model"])
VALUES = st.recursive(
    st.none() | st.integers(0, 9) | st.sampled_from(["", "system", "x"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(NAMES, VALUES))
def test_a_request_of_any_shape_has_at_most_two_hashes(fields):
    assert len(prefix_hashes(fields)) <= 2


@pytest.mark.parametrize(("by_prefix", "replicas_used"), [(True, 1), (False, 3)])
async def test_the_gateway_routes_by_prefix_unless_told_not_to(rig, by_prefix, replicas_used):
    async def name(request):
        return web.json_response(request.host)

    await rig.route_to(name, name, name, by_prefix=by_prefix)
    asked = [chat("", "Hello", *["more"] * turn) for turn in range(6)]
    used = {(await rig.ask(path="/v1/chat/completions", **fields)).json() for fields in asked}
    assert len(used) == replicas_used


async def test_each_key_s_cache_can_be_kept_apart_whatever_salt_a_caller_sends(rig):
    async def salt(key, **fields):
        answer = await rig.ask({"authorization": f"Bearer {key}"}, **fields)
        return answer.json()["body"]["cache_salt"]

    await rig.route_to(
        echo, keys=[ApiKey(digest=token_digest(k)) for k in "ab"], cache_per_key=True
    )
    first = await salt("a")
    assert await salt("a") == first
    assert (
        len(
            {
                first,
                await salt("b"),
                await salt("b", cache_salt=first),
                await salt("a", cache_salt="x"),
            }
        )
        == 4
    )
