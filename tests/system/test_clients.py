"""Third-party clients, and vLLM's own features, through the gateway."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.testbed import TESTBED, vllm
from tests.testbed.product import manifest, up, write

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
