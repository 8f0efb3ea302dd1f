"""Scripts replicas that stream one word a token, and may fail part of the way."""

import json

from serve.protocol import DELIVERED_FIELD, RESUMABLE_HEADER
from tests.testbed.rig import begin_stream


def resumable_replica(words="abcde", *, stop_after=None, then=None, answer_id="id", padding=0):
    """Returns the handler of a replica that streams those of `words` that are not yet delivered.

    With `stop_after`, it sends only that many events, and calls `then(request, response)`.
    """

    async def handler(request):
        delivered = len((await request.json()).get(DELIVERED_FIELD, {}).get("token_ids", []))
        choices = [
            {"text": word, "finish_reason": None, "token_ids": [token_id], "_": "." * padding}
            for token_id, word in enumerate(words)
        ]
        choices[-1]["finish_reason"] = "length"
        chunks = [{"id": answer_id, "created": 1, "choices": [choice]} for choice in choices]
        data = [*map(json.dumps, chunks[delivered:]), "[DONE]"]
        sent = "".join(f"data: {item}\n\n" for item in data[:stop_after])
        response = await begin_stream(request, sent.encode(), {RESUMABLE_HEADER: str(delivered)})
        if stop_after is not None:
            await then(request, response)
        return response

    return handler


def parse_event(line):
    data = line.removeprefix("data: ")
    return data if data == "[DONE]" else json.loads(data)


def text_and_last_event(events):
    """Checks that a stream reads as the first replica's alone, without token ids, and joins it."""
    *chunks, last = events
    assert {chunk["id"] for chunk in chunks} == {"id"}
    assert not any("token_ids" in chunk["choices"][0] for chunk in chunks)
    return "".join(chunk["choices"][0]["text"] for chunk in chunks), last
