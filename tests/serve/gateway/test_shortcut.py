"""Tokens that arrive one by one, as they do from a real replica."""

import asyncio
import json
import random

import orjson
import pytest

from serve.gateway.connection import ClientConnection
from serve.protocol import DELIVERED_FIELD, RESUMABLE_HEADER
from tests.testbed.rig import ASK

WORDS = [f"w{number} " for number in range(60)]


def chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


def token(number):
    last = number == len(WORDS) - 1
    choice = {"text": WORDS[number], "finish_reason": "length" if last else None}
    data = {"id": "id", "created": 1, "choices": [choice | {"token_ids": [number]}]}
    return chunk(b"data: %b\n\n" % orjson.dumps(data))


class Replica:
    """It writes its own HTTP, in pieces that `seed` picks, each once the one before was read."""

    def __init__(self, seed, dies_at=None):
        self.random, self.dies_at = random.Random(seed), dies_at
        self.heard, self.delivered = asyncio.Queue(), []

    async def __call__(self, reader, writer):
        while head := await reader.readline():
            head += await reader.readuntil(b"\r\n\r\n")
            if head.startswith(b"GET"):  # the lookout
                break
            size = int(head.lower().partition(b"content-length: ")[2].split()[0])
            body = json.loads(await reader.readexactly(size))
            self.delivered = body.get(DELIVERED_FIELD, {}).get("token_ids", [])
            if not await self._answer(writer, len(self.delivered)):
                break
        writer.close()

    async def _answer(self, writer, done):
        fields = ["content-type: text/event-stream", "transfer-encoding: chunked"]
        lines = ["HTTP/1.1 200 OK", *fields, f"{RESUMABLE_HEADER}: {done}", "", ""]
        writer.write("\r\n".join(lines).encode())
        for number in range(done, len(WORDS) - 1):
            if number == self.dies_at:
                self.dies_at = None
                return False
            data = token(number)
            cut = self.random.choice([0, 0, 0, self.random.randrange(len(data)), len(data) - 2])
            for piece in filter(None, (data[:cut], data[cut:])):
                writer.write(piece)
                await asyncio.sleep(0.001)
            await self.heard.get()
        writer.write(token(len(WORDS) - 1) + chunk(b"data: [DONE]\n\n") + chunk(b""))
        return True


async def read_answer(rig, replica):
    text = ""
    async with rig.http.stream("POST", "/v1/completions", json=ASK | {"stream": True}) as response:
        async for line in response.aiter_lines():
            if line.startswith("data: {"):
                (choice,) = json.loads(line[6:])["choices"]
                assert "token_ids" not in choice
                text += choice["text"]
                if not choice["finish_reason"]:
                    replica.heard.put_nowait(None)
    return text


@pytest.mark.parametrize("seed", range(3))
async def test_the_short_way_and_the_long_give_one_answer_that_can_be_resumed(
    rig, seed, monkeypatch
):
    written, write = [], ClientConnection.write_chunk
    monkeypatch.setattr(
        ClientConnection, "write_chunk", lambda self, data: written.append(write(self, data))
    )
    monkeypatch.setattr("serve.gateway.failover.SAME_REPLICA_AFTER_S", 0)
    replica = Replica(seed, dies_at=45)
    server = await asyncio.start_server(replica, "127.0.0.1", 0)
    rig.stack.callback(server.close)
    await rig.route_to(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")

    assert await read_answer(rig, replica) == "".join(WORDS)
    assert replica.delivered == list(range(45))
    assert 0 < len(written) < 45
    for _ in range(2):  # the second on a connection that has been short-cut before
        assert await read_answer(rig, replica) == "".join(WORDS)
