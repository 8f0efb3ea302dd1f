"""The OpenAI API's contract, on both real engines, directly and through the gateway."""

import json
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import anthropic
import httpx
import openai
import pytest
from transformers import AutoTokenizer

from tests.testbed import vllm
from tests.testbed.product import events, manifest, metric, replica, up, write
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.heavy
MAX_MODEL_LEN = 4096
CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]
COUNT = "1, 2, 3, 4, 5,"
GREEDY = {"model": "demo", "temperature": 0}


@pytest.fixture(
    scope="module",
    params=[
        ("transformers", "direct"),
        ("transformers", "gateway"),
        pytest.param(("vllm", "direct"), marks=pytest.mark.slow),
        ("vllm", "gateway"),
    ],
    ids="-".join,
)
def api(request, real_model, tmp_path_factory):
    """Starts a real model, and gives clients for it and for its replica's status and metrics."""
    engine, route = request.param
    env, flags = {}, [f"--max-model-len={MAX_MODEL_LEN}"]
    if engine == "vllm":
        env = vllm.environment()
        flags += vllm.FLAGS
    with ExitStack() as stack:
        if route == "direct":
            server = stack.enter_context(
                replica(real_model, f"--engine={engine}", "--", *flags, env=env)
            )
            replica_url = server.url
        else:
            file = tmp_path_factory.mktemp("contract") / "demo.yaml"
            write(file, manifest(uri=real_model, model={"args": flags}))
            server = stack.enter_context(up(file, f"--engine={engine}", env=env))
            replica_url = server.wait_for(ready=1)["replicas"][0]["url"]
        yield SimpleNamespace(
            http=server.http,
            openai=server.openai,
            chat=server.openai.chat.completions.create,
            complete=server.openai.completions.create,
            metric=lambda name, **labels: metric(replica_url, f"headrace_replica_{name}", **labels),
            engine=engine,
            status=lambda: httpx.get(f"{replica_url}/status", timeout=60).json(),
        )


def test_chat_gives_real_text_and_exact_usage(api, real_model):
    answer = api.chat(messages=CAPITAL, max_tokens=100, **GREEDY)
    (choice,) = answer.choices
    assert "Paris" in choice.message.content
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    assert (answer.object, answer.model) == ("chat.completion", "demo")
    tokenizer = AutoTokenizer.from_pretrained(real_model)
    prompt = tokenizer.apply_chat_template(CAPITAL, add_generation_prompt=True)["input_ids"]
    generated = len(tokenizer.encode(choice.message.content)) + 1  # and the end token
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(prompt), generated)
    assert answer.usage.total_tokens == len(prompt) + generated
    assert api.status()["engine"] == api.engine
    assert len(api.status()["weights_digest"]) == 64


def test_a_stream_has_one_id_and_the_same_text(api):
    unstreamed = api.chat(messages=CAPITAL, max_tokens=5, **GREEDY).choices[0]
    chunks = list(api.chat(messages=CAPITAL, max_tokens=5, stream=True, **GREEDY))
    assert len({chunk.id for chunk in chunks}) == 1
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(c.choices[0].delta.content or "" for c in chunks) == unstreamed.message.content
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["length"]


@pytest.mark.parametrize("prefix", ["/v1", "/openai/v1"])
def test_every_route_is_under_both_prefixes(api, prefix):
    assert [model["id"] for model in api.http.get(f"{prefix}/models").json()["data"]] == ["demo"]
    assert api.http.get(f"{prefix}/models/demo").json()["ready"] is True
    body = GREEDY | {"max_tokens": 3}
    completion = api.http.post(f"{prefix}/completions", json=body | {"prompt": COUNT}).json()
    assert (completion["object"], completion["choices"][0]["text"]) == ("text_completion", " 6,")
    assert api.http.post(f"{prefix}/chat/completions", json=body | {"messages": CAPITAL}).is_success


@pytest.mark.parametrize("path", ["chat/completions", "completions"])
def test_include_usage_adds_one_last_chunk(api, path):
    body = {"messages": CAPITAL} if "chat" in path else {"prompt": COUNT}
    body |= GREEDY | {"max_tokens": 4, "stream": True, "stream_options": {"include_usage": True}}
    response = api.http.post(f"/v1/{path}", json=body)
    assert response.headers["content-type"].startswith("text/event-stream")
    *chunks, last, done = events(response)
    assert (last["choices"], last["usage"]["completion_tokens"], done) == ([], 4, "[DONE]")
    assert all(chunk["choices"] and not chunk.get("usage") for chunk in chunks)


def test_max_completion_tokens_is_max_tokens(api):
    new = api.chat(messages=CAPITAL, max_completion_tokens=1, **GREEDY)
    old = api.chat(messages=CAPITAL, max_tokens=1, **GREEDY)
    assert new.choices[0].message.content == old.choices[0].message.content == "The"
    assert (new.usage.completion_tokens, new.choices[0].finish_reason) == (1, "length")


def test_a_stop_string_across_token_boundaries_is_never_sent(api):
    request = {"prompt": COUNT, "max_tokens": 30, "stop": ["7, 8"], **GREEDY}
    unstreamed = api.complete(**request).choices[0]
    assert (unstreamed.text, unstreamed.finish_reason) == (" 6, ", "stop")
    assert (
        "".join(chunk.choices[0].text for chunk in api.complete(stream=True, **request)) == " 6, "
    )


def test_a_stream_never_splits_a_character(api):
    request = {"prompt": "🦀" * 12, "max_tokens": 20, **GREEDY}
    pieces = [chunk.choices[0].text for chunk in api.complete(stream=True, **request)]
    assert "".join(pieces).startswith("🦀🦀🦀")
    assert not any("\ufffd" in piece for piece in pieces[:-1])


def test_text_parts_are_content(api):
    parts = [{"role": "user", "content": [{"type": "text", "text": CAPITAL[0]["content"]}]}]
    assert "Paris" in api.chat(messages=parts, max_tokens=20, **GREEDY).choices[0].message.content


def test_messages_and_the_tokenizer_agree_with_chat(api):
    system = {"role": "system", "content": "Be brief."}
    chat = api.chat(messages=[system, *CAPITAL], max_tokens=20, stop=[" of"], **GREEDY)
    tokenized = api.http.post("/tokenize", json={"model": "demo", "messages": [system, *CAPITAL]})
    assert tokenized.json()["count"] == chat.usage.prompt_tokens
    assert tokenized.json()["max_model_len"] == MAX_MODEL_LEN
    text = api.http.post(
        "/detokenize", json={"model": "demo", "tokens": tokenized.json()["tokens"]}
    )
    assert text.json()["prompt"].endswith("France?<|im_end|>\n<|im_start|>assistant\n")

    request = {"model": "demo", "system": system["content"], "messages": CAPITAL}
    with anthropic.Anthropic(
        base_url=str(api.http.base_url), api_key="none", max_retries=0
    ) as client:
        assert client.messages.count_tokens(**request).input_tokens == chat.usage.prompt_tokens
        request |= {"max_tokens": 20, "stop_sequences": [" of"], "extra_body": {"temperature": 0}}
        with client.messages.stream(**request) as stream:
            answers = [stream.get_final_message(), client.messages.create(**request)]
    for answer in answers:
        assert answer.content[0].text == chat.choices[0].message.content
        assert (answer.stop_reason, answer.stop_sequence) == ("stop_sequence", " of")
        assert answer.usage.output_tokens == chat.usage.completion_tokens


def test_n_gives_that_many_choices(api):
    answer = api.complete(model="demo", prompt=COUNT, n=2, max_tokens=2, temperature=0.01)
    assert sorted(choice.index for choice in answer.choices) == [0, 1]
    assert answer.usage.completion_tokens == 4


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", [CAPITAL, COUNT, ["a", COUNT], [7] * 6], ids=range(4))
def test_a_request_longer_than_the_context_gets_400_even_as_a_stream(api, prompt, stream):
    if prompt is CAPITAL:
        path, field = "chat/completions", "messages"
    else:
        path, field = "completions", "prompt"
    body = GREEDY | {field: prompt, "max_tokens": MAX_MODEL_LEN - 5, "stream": stream}
    response = api.http.post(f"/v1/{path}", json=body)
    assert response.status_code == 400
    assert str(MAX_MODEL_LEN) in response.json()["error"]["message"]


def test_errors_become_the_openai_client_s_exceptions(api):
    with pytest.raises(openai.NotFoundError, match="absent"):
        api.chat(model="absent", messages=CAPITAL)
    with pytest.raises(openai.BadRequestError, match="temperature"):
        api.chat(model="demo", messages=CAPITAL, temperature=-1)
    broken = api.http.post("/v1/chat/completions", content=b"{")
    assert broken.status_code == 400
    assert broken.json()["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_disconnect_stops_generation_and_frees_the_slot(api, stream):
    before = api.metric("generated_tokens_total")
    body = GREEDY | {"prompt": COUNT, "max_tokens": 4000, "ignore_eos": True, "stream": stream}
    text = json.dumps(body)
    with socket.create_connection(("127.0.0.1", api.http.base_url.port), timeout=60) as client:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(text)}"
        client.sendall(f"{head}\r\n\r\n{text}".encode())
        wait_until(lambda: api.metric("generated_tokens_total") > before, "generation to start")
        assert api.metric("running") == 1
    wait_until(lambda: api.metric("running") == 0, "the slot to be freed")

    def only_a_new_request_generates_tokens():
        start = api.metric("generated_tokens_total")
        api.complete(prompt=COUNT, max_tokens=5, **GREEDY)
        return api.metric("generated_tokens_total") == start + 5

    wait_until(only_a_new_request_generates_tokens, "the abandoned request to stop generating")
    assert api.metric("generated_tokens_total") < before + 4000


def test_metrics_have_the_same_names_on_every_engine(api):
    api.complete(prompt=COUNT, max_tokens=3, **GREEDY)
    histograms = ("time_to_first_token_seconds_count", "time_per_token_seconds_count")
    for name in ("prompt_tokens_total", "generated_tokens_total", *histograms):
        assert api.metric(name) > 0
    assert api.metric("waiting") == 0
    assert api.metric("startup_seconds", phase="loading") > 0
    assert api.metric("phase", phase="ready") == 1
