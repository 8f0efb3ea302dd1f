"""Answers that are cut and resumed, on both real engines, against undisturbed ones."""

import asyncio
import signal
from contextlib import suppress

import pytest

from tests.testbed import vllm
from tests.testbed.product import events, manifest, replica, up, write

pytestmark = pytest.mark.heavy
SECRET = "The password is swordfish."
MESSAGES = [{"role": "system", "content": SECRET}, {"role": "user", "content": "Tell a story."}]
GREEDY = {
    "model": "demo",
    "temperature": 0,
    "stream": True,
    "stream_options": {"include_usage": True},
}
KINDS = {
    "chat": ("/v1/chat/completions", {"messages": MESSAGES}),
    "completion": ("/v1/completions", {"prompt": f"{SECRET} Once upon a time"}),
}


def summary(chunks):
    """What a client makes of a stream."""
    *chunks, usage, done = chunks
    choices = [chunk["choices"][0] for chunk in chunks]
    assert done == "[DONE]", done
    assert len({(c["id"], c["created"], c["object"], c["model"]) for c in [*chunks, usage]}) == 1
    assert not any(choice["finish_reason"] for choice in choices[:-1])
    assert not any("token_ids" in choice for choice in choices)
    return {
        "text": "".join(
            c["text"] if "text" in c else c["delta"].get("content", "") for c in choices
        ),
        "roles": sum(bool(choice.get("delta", {}).get("role")) for choice in choices),
        "finish_reason": choices[-1]["finish_reason"],
        "usage": [usage["usage"][f"{part}_tokens"] for part in ("prompt", "completion", "total")],
    }


@pytest.fixture(scope="module", params=["transformers", "vllm"])
def engine(request, tiny_model):
    """Its tokens are single bytes, so many cuts fall inside a character."""
    real = request.param == "vllm"
    args = [f"--engine={request.param}", "--", *(vllm.FLAGS if real else [])]
    with replica(tiny_model, *args, env=vllm.environment() if real else {}) as server:
        server.name = request.param
        yield server


@pytest.fixture
async def cut(rig, engine, monkeypatch):
    """Asks through a gateway whose connection to the replica breaks after some events."""
    cuts = []

    async def pipe(reader, writer, answers):
        with suppress(ConnectionError):
            while data := await (reader.readline() if answers else reader.read(1 << 16)):
                if answers and cuts and data.startswith(b"data: "):
                    if not cuts[0]:
                        writer.write(data[: len(data) // 2])
                        cuts.pop(0)
                        break
                    cuts[0] -= 1
                writer.write(data)
                await writer.drain()
        writer.close()

    async def connect(reader, writer):
        theirs = await asyncio.open_connection("127.0.0.1", engine.http.base_url.port)
        await asyncio.gather(pipe(reader, theirs[1], False), pipe(theirs[0], writer, True))

    async def ask(kind, *after, **fields):
        cuts[:] = after
        path, prompt = KINDS[kind]
        response = await rig.http.post(path, json=GREEDY | prompt | fields)
        ask.uncut = list(cuts)
        return list(events(response))

    monkeypatch.setattr("serve.gateway.failover.SAME_REPLICA_AFTER_S", 0)
    # The pipe passes whole lines, and the answer to a probe ends in none.
    monkeypatch.setattr("serve.gateway.health_check.PROBE_EVERY_S", 3600)
    server = await asyncio.start_server(connect, "127.0.0.1")
    rig.stack.callback(server.close)
    await rig.route_to(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}")
    return ask


@pytest.mark.parametrize("kind", KINDS)
async def test_an_answer_cut_at_any_event_is_the_undisturbed_one(cut, kind):
    chunks = await cut(kind, max_tokens=20)
    whole, made = summary(chunks), 0
    assert "\ufffd" in whole["text"]
    for after in range(len(chunks)):
        assert summary(await cut(kind, after, max_tokens=20)) == whole, after
        made += not cut.uncut
    assert made > 5
    assert summary(await cut(kind, 4, 2, max_tokens=20)) == whole


async def test_a_completion_without_max_tokens_still_ends_at_the_default(cut):
    assert summary(await cut("completion", 2))["usage"][1] == 16


@pytest.mark.parametrize("kind", KINDS)
async def test_a_stop_string_that_lies_across_the_cut_still_stops(cut, engine, kind):
    text = summary(await cut(kind, max_tokens=40))["text"]
    fields = {"max_tokens": 40, "stop": [text[12:17]]}
    chunks = await cut(kind, **fields)
    whole = summary(chunks)
    assert whole["finish_reason"] == "stop"
    for after in range(2, len(chunks)):
        resumed = summary(await cut(kind, after, **fields))
        # vLLM may have made more tokens, in the same chunk, by the time that the stop is seen.
        if engine.name == "vllm" and resumed["usage"] > whole["usage"]:
            resumed["usage"] = whole["usage"]
        assert resumed == whole, after


async def test_sampling_goes_on_from_the_cut_and_never_shows_the_prompt(cut, engine):
    fields = {
        "max_tokens": 30,
        "temperature": 1,
        "seed": 7,
        "frequency_penalty": 1,
        "min_tokens": 30,
    }
    whole, resumed = summary(await cut("chat", **fields)), summary(await cut("chat", 5, **fields))
    assert resumed["usage"] == whole["usage"]
    assert "swordfish" not in resumed["text"]
    assert resumed == whole or engine.name == "vllm"


async def test_what_cannot_be_resumed_ends_with_an_error_event(cut, engine):
    for fields in [{"n": 2, "temperature": 1}, *[{"logprobs": True}] * (engine.name == "vllm")]:
        *_, last = await cut("chat", 3, max_tokens=20, **fields)
        assert last["error"]["code"] == "stream_cut", fields


def test_no_prompt_reaches_the_log(engine):
    path, prompt = KINDS["chat"]
    for wrong in (
        {},
        {"max_tokens": 10**6},
        {"temperature": SECRET},
        {"messages": [{"role": SECRET}]},
    ):
        engine.http.post(path, json={"model": "demo", "max_tokens": 2} | prompt | wrong)
    assert "swordfish" not in engine.output


@pytest.mark.parametrize(
    ("name", "victim"),
    [
        ("transformers", "replica"),
        *(pytest.param("vllm", v, marks=pytest.mark.slow) for v in ("replica", "engine")),
    ],
)
def test_the_real_model_killed_in_mid_answer_gives_the_same_text(
    real_model, tmp_path, name, victim
):
    flags = ["--dtype=float32", "--max-model-len=1024", *(vllm.FLAGS if name == "vllm" else [])]
    file = write(tmp_path / "m.yaml", manifest(uri=real_model, model={"args": flags}))
    env = vllm.environment() if name == "vllm" else {}
    with up(file, f"--engine={name}", env=env) as server:

        def ask(kind):
            path, prompt = KINDS[kind]
            body = GREEDY | prompt | {"max_tokens": 48, "ignore_eos": True}
            with server.http.stream("POST", path, json=body) as response:
                yield from events(response)

        wholes = [summary(ask(kind)) for kind in KINDS]
        (first,) = server.wait_for(ready=1)["replicas"]
        process, streams = server.replica_process(first), [ask(kind) for kind in KINDS]
        if victim == "engine":  # which is what the kernel picks when memory runs out
            (process,) = (p for p in process.children(recursive=True) if "EngineC" in p.name())
        begun = [[next(stream) for _ in range(4)] for stream in streams]
        process.send_signal(signal.SIGKILL)
        assert [summary([*a, *b]) for a, b in zip(begun, streams, strict=True)] == wholes
        assert server.status()["replicas"][0]["id"] != first["id"]
        assert "swordfish" not in server.output
