"""Tests failover from replicas that refuse, die or fail, before an answer and during one."""

import asyncio
import json
import random
import socket

import pytest
from aiohttp import web

from serve.gateway.balancer import EJECTION_BACKOFF, FAILURES_TO_EJECT
from serve.protocol import DELIVERED_FIELD, REFUSED_HEADER, RESUMABLE_HEADER
from serve.server import url_of
from tests.serve.gateway.replicas import parse_event, resumable_replica, text_and_last_event
from tests.serve.gateway.test_metrics import samples_of_demo
from tests.testbed.clock import deadline, real_pause, wait_until_true
from tests.testbed.product import events
from tests.testbed.rig import COMPLETION, begin_stream, die, echo


async def test_refusals_and_dead_addresses_spend_no_retry(rig):
    refusals = [web.Response(status=429, headers={REFUSED_HEADER: "full"}) for _ in range(3)]

    async def full_at_first(request):
        return refusals.pop() if refusals else await echo(request)

    not_listening = rig.stack.enter_context(socket.socket())
    not_listening.bind(("127.0.0.1", 0))
    await rig.route_to(url_of(not_listening), full_at_first)
    pending = rig.ask()
    for left in (2, 1, 0):
        await wait_until_true(lambda left=left: len(refusals) == left, "the next refusal")
        await rig.until(waiting=1)
        rig.clock.advance(0.5)  # past the pause that follows a refusal
    assert (await pending).status_code == 200


async def test_a_replica_that_dies_before_answering_costs_one_retry(rig):
    await rig.route_to(die, echo)
    assert (await rig.ask()).status_code == 200


@pytest.mark.parametrize(
    ("reason", "cause"), [("token", "refused the gateway's token"), ("", "could not be reached")]
)
async def test_a_replica_that_takes_nothing_is_logged_counted_and_named_in_the_504(
    rig, caplog, reason, cause
):
    async def refuse(request):
        return web.Response(status=401, headers={REFUSED_HEADER: reason})

    async def refusals():
        samples = samples_of_demo((await rig.admin_get("/metrics")).text)
        return samples.get(f"replica_refusals_total {reason or 'unreachable'}", 0)

    not_listening = rig.stack.enter_context(socket.socket())
    not_listening.bind(("127.0.0.1", 0))
    await rig.route_to(refuse if reason else url_of(not_listening), timeout_s=7)
    pending = rig.ask()
    for count in (1, 2):
        async with deadline("a refusal"):
            while await refusals() < count:
                await real_pause()
        rig.clock.advance(0.5)
    await rig.clock.skip(7)
    error = (await pending).json()["error"]
    assert error["code"] == "timeout"
    assert cause in error["message"] and "127.0.0.1" not in error["message"]
    assert caplog.text.count(cause) == 1


async def error_status(request):
    return web.json_response({"error": {"message": "CUDA is gone"}}, status=500)


async def error_event(request):
    return await begin_stream(request, b'data: {"error": {"message": "dead", "code": 500}}\n\n')


async def fails_on_bad_requests(request):
    if (await request.json()).get("bad"):
        return await error_status(request)
    return await echo(request)


@pytest.mark.parametrize("fail", [error_status, error_event])
async def test_a_replica_that_keeps_failing_is_ejected_and_later_tried_once(rig, fail):
    received = []

    async def failing(request):
        received.append(request)
        return await fail(request)

    await rig.route_to(failing, echo)
    assert [(await rig.ask()).status_code for _ in range(12)] == [200] * 12
    assert len(received) == 3
    rig.clock.advance(EJECTION_BACKOFF.first_s)
    assert [(await rig.ask()).status_code for _ in range(4)] == [200] * 4
    assert len(received) == 4


async def test_a_request_that_fails_everywhere_gets_no_replica_ejected(rig):
    await rig.route_to(fails_on_bad_requests, fails_on_bad_requests)
    for _ in range(FAILURES_TO_EJECT):
        response = await rig.ask(bad=True)
        assert (response.status_code, response.json()["error"]["message"]) == (500, "CUDA is gone")
    good = rig.ask()
    await rig.until(arrivals=FAILURES_TO_EJECT + 1)
    assert (await rig.load()).waiting == 0
    answers = [await good, await rig.ask()]
    assert len({answer.json()["headers"]["Host"] for answer in answers}) == 2


async def test_a_request_goes_on_past_several_replicas_that_fail_it(rig):
    await rig.route_to(error_status, die, error_status, die, error_status, echo)
    assert (await rig.ask()).status_code == 200


async def close_connection(request, response):
    request.transport.close()


async def end_stream(request, response):
    pass


async def send_server_error(request, response):
    await response.write(b'data: {"error": {"message": "x", "type": "server_error"}}\n\n')


@pytest.mark.parametrize("event_count", [1, 4, 5])
@pytest.mark.parametrize("failure", [close_connection, end_stream, send_server_error])
async def test_a_cut_stream_is_resumed_elsewhere_as_one(rig, event_count, failure):
    await rig.route_to(
        resumable_replica(stop_after=event_count, then=failure),
        resumable_replica(answer_id="other"),
    )
    assert text_and_last_event(events(await rig.ask(stream=True))) == ("abcde", "[DONE]")
    await rig.until(running=0, arrivals=1, completions=1)


async def test_a_plain_stream_that_is_cut_inside_an_event_ends_with_an_error_event(rig):
    relayed = asyncio.Event()

    async def cut(request):
        response = await begin_stream(request, b'data: 1\n\ndata: {"half')
        await relayed.wait()
        request.transport.abort()
        return response

    await rig.route_to(cut)
    async with rig.stream() as lines:
        assert await anext(lines) == "data: 1"
        relayed.set()
        (last,) = [line async for line in lines]
    assert parse_event(last)["error"]["code"] == "stream_cut"


@pytest.mark.parametrize(
    "ending",
    [
        b"",
        b'data: {"choices": [{"te',
        b'data: {"choices": [{"finish_reason": "abort"}]}\n\ndata: [DONE]\n\n',
        b'data: {"error": {"message": "dead", "code": 500}}\n\ndata: [DONE]\n\n',
    ],
    ids=["nothing", "half an event", "abort", "error"],
)
async def test_a_stream_that_cannot_be_resumed_never_stops_silently(rig, ending):
    async def unfinished(request):
        return await begin_stream(request, b'data: {"choices": []}\n\n' + ending)

    await rig.route_to(unfinished)
    first, last = events(await rig.ask(stream=True))
    assert (first, last["error"]["code"]) == ({"choices": []}, "stream_cut")
    await rig.until(running=0, completions=0)


async def test_a_stream_outlives_many_lost_connections(rig):
    await rig.route_to(
        *[resumable_replica(stop_after=1, then=close_connection)] * 4, resumable_replica()
    )
    assert text_and_last_event(events(await rig.ask(stream=True))) == ("abcde", "[DONE]")


async def lose_replica_in_mid_stream(rig, *, other, remaining, **fields):
    """Cuts a stream whose service has one `other` replica, and leaves it waiting in the queue."""
    cut = asyncio.Event()

    async def wait_and_close(request, response):
        await cut.wait()
        request.transport.close()

    first = await rig.endpoint(resumable_replica(stop_after=2, then=wait_and_close), **fields)
    await rig.route_to(first, other)
    pending = rig.ask(stream=True)
    await rig.until(running=1)
    await rig.route_to(*remaining)
    cut.set()
    await rig.until(waiting=1)
    return pending


async def test_a_cut_stream_is_resumed_by_a_draining_sibling(rig):
    newer = await rig.endpoint(echo, revision="new")
    pending = await lose_replica_in_mid_stream(rig, other=newer, remaining=[newer])
    await rig.route_to(newer, draining=[await rig.endpoint(resumable_replica())], revisions=["new"])
    assert text_and_last_event(events(await pending)) == ("abcde", "[DONE]")
    assert (await rig.ask()).json()["body"] == COMPLETION


async def test_a_cut_stream_is_resumed_by_the_next_revision_of_the_same_model(rig):
    other = await rig.endpoint(echo, revision="other", model_digest="other")
    pending = await lose_replica_in_mid_stream(rig, other=other, remaining=[], model_digest="m")
    await rig.route_to(other, revisions=["other", "new"], starting=1)
    assert (await rig.load()).waiting == 1
    newer = await rig.endpoint(resumable_replica(), revision="new", model_digest="m")
    await rig.route_to(other, newer, revisions=["other", "new"])
    assert text_and_last_event(events(await pending)) == ("abcde", "[DONE]")


async def test_a_cut_stream_waits_for_its_own_revision_and_holds_up_no_other(rig):
    newer = await rig.endpoint(echo, revision="new")
    pending = await lose_replica_in_mid_stream(rig, other=newer, remaining=[newer])
    assert (await rig.ask()).json()["body"] == COMPLETION
    await rig.route_to(newer, resumable_replica())
    assert text_and_last_event(events(await pending)) == ("abcde", "[DONE]")


@pytest.mark.parametrize("difference", [{"revision": "new"}, {"weights_digest": "other"}])
async def test_an_answer_is_never_resumed_by_other_weights(rig, difference):
    other = await rig.endpoint(resumable_replica(), **difference)
    pending = await lose_replica_in_mid_stream(rig, other=other, remaining=[])
    await rig.route_to(other, revisions=[other.revision])
    text, last = text_and_last_event(events(await pending))
    assert text == "ab"
    assert last["error"]["code"] == "stream_cut"
    assert "weights, tokenizer and template" in last["error"]["message"]


WORDS = [f"w{number} " for number in range(20)]


def http_chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


class SplittingReplica:
    """Writes its own HTTP, so that it can split a token's chunk, or die, at any byte."""

    def __init__(self, rig, seed, dies_at_token):
        self._rig = rig
        self._random = random.Random(seed)
        self._dies_at_token = dies_at_token
        self.delivered = []  # the token ids that came with each request

    async def __call__(self, reader, writer):
        while await reader.readline():
            head = await reader.readuntil(b"\r\n\r\n")
            if b"content-length" not in head.lower():  # a health check
                writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")
                continue
            size = int(head.lower().partition(b"content-length: ")[2].split()[0])
            body = json.loads(await reader.readexactly(size))
            self.delivered.append(body.get(DELIVERED_FIELD, {}).get("token_ids", []))
            if not await self._answer(writer, first_token=len(self.delivered[-1])):
                break
        writer.close()

    async def _answer(self, writer, first_token):
        """Streams the rest of the answer. Returns false if it died on the way."""
        writer.write(
            b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n"
            + f"{RESUMABLE_HEADER}: {first_token}\r\n\r\n".encode()
        )
        for token_id in range(first_token, len(WORDS)):
            finish_reason = "length" if token_id == len(WORDS) - 1 else None
            choice = {"text": WORDS[token_id], "finish_reason": finish_reason}
            chunk = {"id": "id", "created": 1, "choices": [choice | {"token_ids": [token_id]}]}
            data = http_chunk(b"data: %b\n\n" % json.dumps(chunk).encode())
            if token_id == self._dies_at_token:
                self._dies_at_token = None
                writer.write(data[: self._random.randrange(len(data) - 2)])
                return False
            # Often in the chunk's size, or in the line ends of the event and of the chunk.
            split = self._random.choice([*range(-4, 5), self._random.randrange(len(data))])
            writer.write(data[:split])
            await self._rig.load()  # while the gateway answers this, it also reads that part
            writer.write(data[split:])
        writer.write(http_chunk(b"data: [DONE]\n\n") + http_chunk(b""))
        return True


@pytest.mark.parametrize("seed", range(3))
async def test_a_stream_that_is_split_and_cut_at_any_byte_gives_one_answer(rig, seed):
    replica = SplittingReplica(rig, seed, dies_at_token=15)
    server = await asyncio.start_server(replica, "127.0.0.1", 0)
    rig.stack.callback(server.close)
    await rig.route_to(url_of(server.sockets[0]))
    expected = ("".join(WORDS), "[DONE]")

    with rig.clock.ticking():  # past the replica's pause
        assert text_and_last_event(events(await rig.ask(stream=True))) == expected
    await rig.until(running=0)
    assert text_and_last_event(events(await rig.ask(stream=True))) == expected
    assert replica.delivered == [[], list(range(15)), []]
