"""Replicas that die, fail or freeze, before an answer and during one."""

import asyncio
import json

import pytest
from aiohttp import web

from serve.gateway import failover as delivery
from serve.gateway import health_check as health_checker
from serve.protocol import DELIVERED_FIELD, REFUSED_HEADER, RESUMABLE_HEADER
from tests.testbed.product import events
from tests.testbed.rig import ASK, begin_stream, die, echo


async def test_a_stream_that_is_cut_ends_with_an_error_event(rig):
    async def cut(request):
        response = await begin_stream(request, b'data: 1\n\ndata: {"half')
        await relayed.wait()
        request.transport.abort()
        return response

    relayed = asyncio.Event()
    await rig.route_to(cut)
    async with rig.http.stream("POST", "/v1/completions", json=ASK) as response:
        lines = [relayed.set() or line async for line in response.aiter_lines() if line]
    assert lines[0] == "data: 1"
    assert len(lines) == 2
    assert json.loads(lines[1].removeprefix("data: "))["error"]["code"] == "stream_cut"


async def test_refusals_and_dead_addresses_spend_no_retry(rig):
    refusals = [web.Response(status=429, headers={REFUSED_HEADER: "full"}) for _ in range(3)]

    async def reluctant(request):
        return refusals.pop() if refusals else await echo(request)

    await rig.route_to("http://127.0.0.1:1", reluctant)
    assert (await rig.ask()).status_code == 200
    assert not refusals


async def test_a_replica_that_dies_before_answering_costs_one_retry(rig):
    await rig.route_to(die, echo)
    assert (await rig.ask()).status_code == 200


async def test_a_request_that_kills_replicas_is_not_sent_to_all(rig):
    killed = []

    async def fragile(request):
        killed.append(request)
        return await die(request)

    await rig.route_to(*[fragile] * 5)
    assert (await rig.ask()).status_code == 502
    assert len(killed) == 2


async def broken(request):
    return web.json_response({"error": {"message": "CUDA is gone"}}, status=500)


async def error_event(request):
    return await begin_stream(request, b'data: {"error": {"message": "dead", "code": 500}}\n\n')


@pytest.mark.parametrize("failing", [broken, error_event])
async def test_a_replica_that_keeps_failing_is_taken_out(rig, failing, monkeypatch):
    monkeypatch.setattr("serve.gateway.balancer._FIRST_REST_S", 3600)
    asked = []

    async def counted(request):
        asked.append(request)
        return await failing(request)

    await rig.route_to(counted, echo)
    assert [(await rig.ask()).status_code for _ in range(12)] == [200] * 12
    assert len(asked) == 3


async def test_a_request_that_fails_everywhere_takes_no_replica_out(rig, monkeypatch):
    monkeypatch.setattr("serve.gateway.balancer.Backend.failed", None)
    await rig.route_to(broken, broken)
    response = await rig.ask()
    assert (response.status_code, response.json()["error"]["message"]) == (500, "CUDA is gone")


def speller(words=None, then=None, text="abcde", name="id", padding=0):
    """A replica that spells `text` on from where it is told to, and stops after `words`."""

    async def handler(request):
        done = len((await request.json()).get(DELIVERED_FIELD, {}).get("token_ids", []))
        chunks = [
            {"text": word, "finish_reason": None, "token_ids": [id], "_": "." * padding}
            for id, word in enumerate(text)
        ]
        chunks[-1]["finish_reason"] = "length"
        data = [json.dumps({"id": name, "created": 1, "choices": [c]}) for c in chunks[done:]]
        sent = "".join(f"data: {item}\n\n" for item in [*data, "[DONE]"][:words])
        response = await begin_stream(request, sent.encode(), {RESUMABLE_HEADER: str(done)})
        if words is not None:
            await then(request, response)
        return response

    return handler


async def close(request, response):
    request.transport.close()


async def end_quietly(request, response):
    pass


async def report_a_fault(request, response):
    await response.write(b'data: {"error": {"message": "x", "type": "server_error"}}\n\n')


async def freeze(request, response=None):
    await asyncio.Future()


def spelt(response):
    *chunks, last = events(response)
    assert {chunk["id"] for chunk in chunks} == {"id"}
    assert not any("token_ids" in chunk["choices"][0] for chunk in chunks)
    return "".join(chunk["choices"][0]["text"] for chunk in chunks), last


@pytest.mark.parametrize("words", [1, 4, 5])
@pytest.mark.parametrize("ending", [close, end_quietly, report_a_fault])
async def test_a_cut_stream_goes_on_elsewhere_as_one(rig, words, ending):
    await rig.route_to(speller(words, ending), speller(name="other"))
    assert spelt(await rig.ask(stream=True)) == ("abcde", "[DONE]")
    await rig.until(running=0, arrivals=1, completions=1)


@pytest.fixture
def keen_lookout(monkeypatch):
    monkeypatch.setattr(health_checker, "PROBE_EVERY_S", 0.05)


async def test_requests_leave_a_replica_that_has_frozen(keen_lookout, rig):
    await rig.route_to(await rig.endpoint(speller(2, freeze), health=freeze), speller())
    assert spelt(await rig.ask(stream=True)) == ("abcde", "[DONE]")


async def test_a_request_on_a_frozen_only_replica_waits_for_the_next(
    keen_lookout, rig, monkeypatch
):
    monkeypatch.setattr(delivery, "SAME_REPLICA_AFTER_S", 0)
    await rig.route_to(await rig.endpoint(freeze, health=freeze))
    held = rig.ask()
    await rig.until(waiting=1)
    await rig.route_to(echo)
    assert (await held).status_code == 200


async def test_a_slow_reader_loses_nothing_when_its_replica_falls_silent(
    keen_lookout, rig, monkeypatch
):
    words = [f" {number}" for number in range(1000)]
    probes = asyncio.Queue()

    async def silent(request):
        probes.put_nowait(request)
        await freeze(request)

    await rig.route_to(
        await rig.endpoint(speller(900, freeze, words, padding=20_000), health=silent),
        speller(text=words),
    )
    async with rig.http.stream("POST", "/v1/completions", json=ASK | {"stream": True}) as response:
        for _ in range(6):
            await probes.get()
        await response.aread()
    assert spelt(response) == ("".join(words), "[DONE]")


async def test_a_failed_request_holds_up_no_other(rig, monkeypatch):
    async def choosy(request):
        return await (broken if (await request.json()).get("bad") else echo)(request)

    monkeypatch.setattr(delivery, "SAME_REPLICA_AFTER_S", 3600)
    await rig.route_to(choosy)
    bad = rig.ask(bad=True)
    await rig.until(arrivals=1, running=0)
    assert (await rig.ask()).status_code == 200
    bad.cancel()


@pytest.mark.parametrize(
    "ending",
    [
        b"",
        b'data: {"choices": [{"te',
        b'data: {"choices": [{"finish_reason": "abort"}]}\n\ndata: [DONE]\n\n',
        b'data: {"error": {"message": "dead", "code": 500}}\n\ndata: [DONE]\n\n',
    ],
)
async def test_a_stream_that_cannot_be_resumed_never_stops_silently(rig, ending):
    async def unfinished(request):
        return await begin_stream(request, b'data: {"choices": []}\n\n' + ending)

    await rig.route_to(unfinished)
    first, last = events(await rig.ask(stream=True))
    assert (first, last["error"]["code"]) == ({"choices": []}, "stream_cut")
    await rig.until(running=0, completions=0)


async def test_a_stream_that_kills_replicas_is_given_up(rig):
    await rig.route_to(*[speller(1, close) for _ in range(5)])
    text, last = spelt(await rig.ask(stream=True))
    assert (text, last["error"]["type"]) == ("abc", "server_error")


@pytest.fixture
def no_second_try(monkeypatch):
    monkeypatch.setattr(delivery, "SAME_REPLICA_AFTER_S", 0)
    monkeypatch.setattr("serve.gateway.balancer._FAILURES_TO_REST", 1)
    monkeypatch.setattr("serve.gateway.balancer._FIRST_REST_S", 30)


async def test_a_cut_stream_waits_for_its_own_revision_and_holds_up_no_other(rig, no_second_try):
    first, newer = await rig.endpoint(speller(2, close)), await rig.endpoint(echo, revision="new")
    await rig.route_to(first, newer)
    cut = rig.ask(stream=True)
    await rig.until(waiting=1)
    await rig.route_to(newer)
    assert (await rig.ask()).json()["body"] == ASK
    await rig.route_to(newer, speller())
    assert spelt(await cut) == ("abcde", "[DONE]")


@pytest.mark.parametrize("other", [{"revision": "new"}, {"weights_digest": "other"}])
async def test_an_answer_is_never_continued_by_other_weights(rig, no_second_try, other):
    stranger = await rig.endpoint(speller(), **other)
    await rig.route_to(speller(2, close), stranger)
    cut = rig.ask(stream=True)
    await rig.until(waiting=1)
    await rig.route_to(stranger, revisions=[stranger.revision])
    text, last = spelt(await cut)
    assert text == "ab"
    assert "revision and weights" in last["error"]["message"]
