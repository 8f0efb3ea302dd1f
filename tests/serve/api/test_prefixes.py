import json
from itertools import cycle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from serve.api.json_body import JsonBody
from serve.api.prefixes import prefix_hashes

LONG_TEXT = "You are the keeper of the mill. " * 40


def chat(system, *turns):
    roles = cycle(["user", "assistant"])
    messages = [{"role": next(roles), "content": text} for text in turns]
    return {"messages": [{"role": "system", "content": system}, *messages]}


@pytest.mark.parametrize("system", ["Be brief.", LONG_TEXT], ids=["short", "long"])
def test_the_turns_of_a_conversation_hash_alike(system):
    first = prefix_hashes(chat(system, "Hello"))
    assert prefix_hashes(chat(system, "Hello", "Hi.", "More")) == first
    assert prefix_hashes(chat(system, "Other"))[-1] != first[-1]
    assert prefix_hashes(chat(system, "Hello") | {"cache_salt": "x"})[0] != first[0]


def test_a_prompt_that_grows_hashes_alike_and_a_short_one_has_no_hash():
    hashes = prefix_hashes({"prompt": LONG_TEXT * 4})
    assert hashes
    assert prefix_hashes({"prompt": LONG_TEXT * 4 + "more"}) == hashes
    assert prefix_hashes({"prompt": "Hello"}) == ()


@pytest.mark.parametrize(
    "short, long",
    [
        (chat(LONG_TEXT, "Hello"), chat(LONG_TEXT, "Hello", "é" * 200_000)),
        ({"prompt": "水" * 5000}, {"prompt": "水" * 200_000}),
        ({"prompt": [7] * 5000}, {"prompt": [7] * 200_000}),
    ],
    ids=["chat", "text", "tokens"],
)
async def test_a_prompt_hashes_alike_once_it_is_too_large_to_be_decoded(short, long):
    assert prefix_hashes(await JsonBody.parse(json.dumps(long).encode())) == prefix_hashes(short)


NAMES = st.sampled_from(["messages", "input", "prompt", "tools", "role", "content", "model"])
VALUES = st.recursive(
    st.none() | st.integers(0, 9) | st.sampled_from(["", "system", "x"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=8,
)


@given(st.dictionaries(NAMES, VALUES))
def test_a_request_of_any_shape_has_at_most_two_hashes(fields):
    assert len(prefix_hashes(fields)) <= 2


def test_a_number_past_64_bits_gives_no_prefix_and_no_error():
    assert prefix_hashes({"prompt": [2**70] * 1000}) == ()
