"""Third-party clients, and vLLM's own features, through the gateway."""

import json
import os
import subprocess
from pathlib import Path

import anthropic
import openai
import pytest

from tests.testbed import TESTBED, vllm
from tests.testbed.product import manifest, up, write
from tests.testbed.teams import bill_in

pytestmark = pytest.mark.heavy
WEATHER = [{"role": "user", "content": "What is the weather in Paris?"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", "Oslo"]}},
    "required": ["city"],
    "additionalProperties": False,
}


def test_the_node_client_works(tmp_path):
    modules = TESTBED / "node" / "node_modules"
    if not modules.exists():
        pytest.skip("needs the openai client for Node.js: tests/testbed/install.sh node")
    file = write(tmp_path / "demo.yaml", manifest(model={"args": ["--api-key=right"]}))
    with up(file, "--engine=synthetic") as system:
        command = ["node", Path(__file__).with_name("node_client.cjs"), system.url]
        env = os.environ | {"NODE_PATH": str(modules)}
        result = json.loads(subprocess.check_output(command, env=env, timeout=180))
    assert (result["models"], result["refusal"]) == (["demo"], "AuthenticationError")
    assert result["streamed"] == result["unstreamed"]
    assert len(result["unstreamed"].split()) == 8


def test_a_browser_may_call_only_the_service_that_allows_its_page(tmp_path, page):
    fetch = """async ([url, model]) => {
        const body = JSON.stringify({model, prompt: "a", max_tokens: 2, stream: true});
        const headers = {"content-type": "application/json", authorization: "Bearer sk"};
        try {
            const response = await fetch(url, {method: "POST", headers, body});
            return [response.headers.has("x-request-id"), await response.text()];
        } catch (error) {
            return [false, error.name];
        }
    }"""
    file = write(tmp_path / "demo.yaml", manifest("private"))
    with up(file, "--engine=synthetic") as system:
        page.goto(f"{system.admin_url}/health")  # another port is another origin
        args = [f"--allowed-origins={json.dumps([system.admin_url])}", "--api-key=sk"]
        write(file, manifest("private"), manifest(model={"args": args}))
        system.wait_for("demo", ready=1)
        url = f"{system.url}/v1/completions"
        sees_headers, text = page.evaluate(fetch, [url, "demo"])
        assert sees_headers and text.endswith("data: [DONE]\n\n")
        assert page.evaluate(fetch, [url, "private"]) == [False, "TypeError"]
        assert "ignores --allowed-origins" not in system.output


@pytest.fixture(scope="module")
def system(real_model, tmp_path_factory):
    flags = [*vllm.FLAGS, "--max-model-len=2048"]
    tool_flags = [
        "--enable-auto-tool-choice",
        "--tool-call-parser=hermes",
        '--structured-outputs-config={"backend": "xgrammar", "disable_any_whitespace": true}',
    ]
    file = write(
        tmp_path_factory.mktemp("clients") / "all.yaml",
        manifest(uri=real_model, model={"args": flags + tool_flags}),
        manifest("embedder", real_model, model={"args": [*flags, "--runner=pooling"]}),
    )
    # This makes a named tool call bare JSON. The small model was not taught the tags around one.
    env = vllm.environment() | {"VLLM_ENFORCE_STRICT_TOOL_CALLING": "false"}
    env["VLLM_ENABLE_RESPONSES_API_STORE"] = "1"
    with up(file, "--engine=vllm", env=env) as running:
        for name in ("demo", "embedder"):
            running.wait_for(name, ready=1)
        yield running


@pytest.mark.slow
def test_tool_calls_pass_through_with_and_without_streaming(system):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    request = {"model": "demo", "messages": WEATHER, "tools": tools, "max_tokens": 60}
    request["tool_choice"] = {"type": "function", "function": {"name": "weather"}}
    (call,) = system.openai.chat.completions.create(**request).choices[0].message.tool_calls
    assert call.function.name == "weather"
    assert json.loads(call.function.arguments) == {"city": "Paris"}
    chunks = system.openai.chat.completions.create(**request, stream=True)
    parts = [part for chunk in chunks for part in chunk.choices[0].delta.tool_calls or ()]
    assert json.loads("".join(part.function.arguments or "" for part in parts)) == {"city": "Paris"}


@pytest.mark.slow
def test_a_json_schema_is_obeyed(system):
    response_format = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}
    answer = system.openai.chat.completions.create(
        model="demo", messages=WEATHER, response_format=response_format, max_tokens=60
    )
    assert json.loads(answer.choices[0].message.content) == {"city": "Paris"}


@pytest.mark.slow
def test_embeddings_pass_through(system):
    answer = system.openai.embeddings.create(model="embedder", input=["water", "wheel", "water"])
    first, second, third = (item.embedding for item in answer.data)
    assert len(first) == 576
    assert first == third
    assert first != second


@pytest.mark.slow
def test_responses_pass_through_with_and_without_streaming(system):
    request = {"model": "demo", "input": "What is the capital of France?", "max_output_tokens": 20}
    text = system.openai.responses.create(**request).output_text
    events = list(system.openai.responses.create(**request, stream=True))
    assert "Paris" in text
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == text


@pytest.mark.slow
def test_a_stored_response_is_fetched_and_continued(system):
    responses = system.openai.responses
    first = responses.create(model="demo", input="My name is Ada.", max_output_tokens=8)
    assert responses.retrieve(first.id).output_text == first.output_text
    request = {"model": "demo", "input": "What is my name?", "max_output_tokens": 8}
    second = responses.create(**request, previous_response_id=first.id)
    assert second.usage.input_tokens > first.usage.total_tokens
    with pytest.raises(openai.BadRequestError, match="annot cancel"):
        responses.cancel(first.id)


@pytest.mark.slow
def test_anthropic_s_client_works_and_is_billed_what_it_was_told(system):
    def billed():
        rows = system.http.get(f"{system.admin_url}/usage").json()
        return bill_in(row for row in rows if row["service"] == "demo").get("", [0, 0, 0])

    before = billed()
    request = {"model": "demo", "messages": [{"role": "user", "content": "Name France's capital."}]}
    with anthropic.Anthropic(base_url=system.url, api_key="none", max_retries=0) as client:
        prompt_tokens = client.messages.count_tokens(**request).input_tokens
        plain = client.messages.create(**request, max_tokens=20)
        with client.messages.stream(**request, max_tokens=20) as stream:
            streamed = stream.get_final_message()
        with pytest.raises(anthropic.NotFoundError):
            client.messages.create(**request | {"model": "absent"}, max_tokens=1)
    assert "Paris" in plain.content[0].text
    assert streamed.content[0].text == plain.content[0].text
    added = [now - then for now, then in zip(billed(), before, strict=True)]
    assert added == [3, 2 * prompt_tokens, 2 * plain.usage.output_tokens]


@pytest.mark.slow
def test_the_tokenizer_and_the_pooling_routes_pass_through(system):
    def post(path, model, **fields):
        return system.http.post(path, json={"model": model, **fields}).raise_for_status().json()

    tokens = post("/tokenize", "demo", prompt="water wheel")["tokens"]
    assert post("/detokenize", "demo", tokens=tokens)["prompt"] == "water wheel"
    ranked = post("/v2/rerank", "embedder", query="water", documents=["tax law", "water"])
    assert ranked["results"][0]["index"] == 1
    assert post("/score", "embedder", queries="a", documents="a")["data"][0]["score"] > 0.99
    assert len(post("/pooling", "embedder", input="a", task="embed")["data"][0]["data"]) == 576


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "path"), [("openai", "completions"), ("openai-chat", "chat/completions")]
)
def test_vllm_s_own_benchmark_runs_against_the_gateway(system, real_model, tmp_path, backend, path):
    command = [vllm.COMMAND, "bench", "serve", f"--backend={backend}", f"--endpoint=/v1/{path}"]
    command += [f"--base-url={system.url}", "--model=demo", f"--tokenizer={real_model}"]
    command += ["--dataset-name=random", "--random-input-len=16", "--random-output-len=8"]
    command += ["--num-prompts=4", "--ignore-eos", "--save-result", f"--result-dir={tmp_path}"]
    subprocess.run(command, env=os.environ | vllm.environment(), check=True, timeout=500)
    result = json.loads(next(tmp_path.glob("*.json")).read_text())
    assert (result["completed"], result["total_output_tokens"]) == (4, 32)
