"""Compares answers that are cut and resumed with undisturbed ones, on both real engines."""

import asyncio
import signal
from contextlib import closing, suppress
from operator import itemgetter

import pytest

from serve.server import url_of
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
    """Checks that a stream is well formed, and returns what a client makes of it."""
    *chunks, usage, done = chunks
    choices = [chunk["choices"][0] for chunk in chunks]
    assert done == "[DONE]", done
    identity = itemgetter("id", "created", "object", "model")
    assert len({identity(chunk) for chunk in [*chunks, usage]}) == 1
    assert not any(choice["finish_reason"] for choice in choices[:-1])
    assert not any("token_ids" in choice for choice in choices)
    return {
        "text": "".join(
            choice["text"] if "text" in choice else choice["delta"].get("content", "")
            for choice in choices
        ),
        "roles": sum(bool(choice.get("delta", {}).get("role")) for choice in choices),
        "finish_reason": choices[-1]["finish_reason"],
        "usage": [usage["usage"][f"{part}_tokens"] for part in ("prompt", "completion", "total")],
    }


def flags_and_environment(engine_name):
    if engine_name == "vllm":
        return vllm.FLAGS, vllm.environment()
    return [], {}


@pytest.fixture(scope="module", params=["transformers", "vllm"])
def engine(request, tiny_model):
    """Starts a replica whose tokens are single bytes, so many cuts fall inside a character."""
    flags, env = flags_and_environment(request.param)
    with replica(tiny_model, f"--engine={request.param}", "--", *flags, env=env) as server:
        server.name = request.param
        yield server


class CuttingProxy:
    """Stands between a gateway and a replica, and breaks a connection in the middle of an event."""

    def __init__(self, rig, replica_port):
        self._rig = rig
        self._replica_port = replica_port
        self.cuts_left = []  # for each cut to come, the events to pass on before it

    async def ask(self, kind, *cut_after, **fields):
        """Returns the events of an answer whose attempts are cut after these numbers of events."""
        self.cuts_left = list(cut_after)
        path, prompt = KINDS[kind]
        with self._rig.clock.ticking():  # a replica that has dropped a connection is paused
            response = await self._rig.http.post(path, json=GREEDY | prompt | fields)
        return list(events(response))

    async def handle_connection(self, gateway_reader, gateway_writer):
        reader, writer = await asyncio.open_connection("127.0.0.1", self._replica_port)
        await asyncio.gather(
            self._copy(gateway_reader, writer, may_cut=False),
            self._copy(reader, gateway_writer, may_cut=True),
        )

    async def _copy(self, reader, writer, *, may_cut):
        with suppress(ConnectionError), closing(writer):
            while data := await reader.read(1 << 16):
                for line in data.splitlines(keepends=True):
                    if may_cut and self.cuts_left and line.startswith(b"data: "):
                        if self.cuts_left[0] == 0:
                            self.cuts_left.pop(0)
                            writer.write(line[: len(line) // 2])
                            return
                        self.cuts_left[0] -= 1
                    writer.write(line)
                    await writer.drain()


@pytest.fixture
async def proxy(rig, engine):
    proxy = CuttingProxy(rig, engine.http.base_url.port)
    server = await asyncio.start_server(proxy.handle_connection, "127.0.0.1")
    rig.stack.callback(server.close)
    await rig.route_to(url_of(server.sockets[0]))
    return proxy


@pytest.mark.parametrize("kind", KINDS)
async def test_an_answer_cut_at_any_event_is_the_undisturbed_one(proxy, kind):
    chunks = await proxy.ask(kind, max_tokens=20)
    undisturbed = summary(chunks)
    assert "\ufffd" in undisturbed["text"]
    cuts_made = 0
    for after in range(len(chunks)):
        assert summary(await proxy.ask(kind, after, max_tokens=20)) == undisturbed, after
        if not proxy.cuts_left:  # vLLM may put the same tokens in fewer events
            cuts_made += 1
    assert cuts_made > 5
    assert summary(await proxy.ask(kind, 4, 2, max_tokens=20)) == undisturbed


async def test_a_completion_without_max_tokens_still_ends_at_the_default(proxy):
    _, completion_tokens, _ = summary(await proxy.ask("completion", 2))["usage"]
    assert completion_tokens == 16


@pytest.mark.parametrize("kind", KINDS)
async def test_a_stop_string_that_lies_across_the_cut_still_stops(proxy, engine, kind):
    text = summary(await proxy.ask(kind, max_tokens=40))["text"]
    fields = {"max_tokens": 40, "stop": [text[12:17]]}
    chunks = await proxy.ask(kind, **fields)
    undisturbed = summary(chunks)
    assert undisturbed["finish_reason"] == "stop"
    for after in range(2, len(chunks)):
        resumed = summary(await proxy.ask(kind, after, **fields))
        # vLLM may have made more tokens, in the same chunk, by the time that the stop is seen.
        if engine.name == "vllm" and resumed["usage"] > undisturbed["usage"]:
            resumed["usage"] = undisturbed["usage"]
        assert resumed == undisturbed, after


async def test_sampling_goes_on_from_the_cut_and_never_shows_the_prompt(proxy, engine):
    fields = {
        "max_tokens": 30,
        "temperature": 1,
        "seed": 7,
        "frequency_penalty": 1,
        "min_tokens": 30,
    }
    undisturbed = summary(await proxy.ask("chat", **fields))
    resumed = summary(await proxy.ask("chat", 5, **fields))
    assert resumed["usage"] == undisturbed["usage"]
    assert "swordfish" not in resumed["text"]
    if engine.name != "vllm":
        assert resumed == undisturbed


async def test_what_cannot_be_resumed_ends_with_an_error_event(proxy, engine):
    cases = [{"n": 2, "temperature": 1}]
    if engine.name == "vllm":
        cases.append({"logprobs": True})
    for fields in cases:
        *_, last = await proxy.ask("chat", 3, max_tokens=20, **fields)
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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "victim"), [("transformers", "replica"), ("vllm", "replica"), ("vllm", "engine")]
)
def test_the_real_model_killed_in_mid_answer_gives_the_same_text(
    real_model, tmp_path, name, victim
):
    engine_flags, env = flags_and_environment(name)
    flags = ["--dtype=float32", "--max-model-len=1024", *engine_flags]
    file = write(tmp_path / "m.yaml", manifest(uri=real_model, model={"args": flags}))
    with up(file, f"--engine={name}", env=env) as server:

        def ask(kind):
            path, prompt = KINDS[kind]
            body = GREEDY | prompt | {"max_tokens": 48, "ignore_eos": True}
            with server.http.stream("POST", path, json=body) as response:
                yield from events(response)

        undisturbed = [summary(ask(kind)) for kind in KINDS]
        (first,) = server.wait_for(ready=1)["replicas"]
        process, streams = server.replica_process(first), [ask(kind) for kind in KINDS]
        if victim == "engine":  # which is what the kernel picks when memory runs out
            children = process.children(recursive=True)
            (process,) = (child for child in children if "EngineC" in child.name())
        starts = [[next(stream) for _ in range(4)] for stream in streams]
        process.send_signal(signal.SIGKILL)
        resumed = [[*start, *stream] for start, stream in zip(starts, streams, strict=True)]
        assert [summary(chunks) for chunks in resumed] == undisturbed
        assert server.status()["replicas"][0]["id"] != first["id"]
        assert "swordfish" not in server.output
