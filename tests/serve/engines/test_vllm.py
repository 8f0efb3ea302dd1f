"""Tests the vllm engine, with stand-in commands and with the real vLLM."""

import os
import signal
import sys
import threading
from pathlib import Path

import orjson
import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from headrace_core.errors import HeadraceError
from serve.api.json_body import JsonBody
from serve.engines.engine import EngineSettings
from serve.engines.vllm.engine import VllmEngine, serve_arguments
from serve.engines.vllm.metrics import VllmLoad, exported_metrics, parse_load
from serve.engines.vllm.resume import can_resume
from tests.testbed import PROJECT, vllm
from tests.testbed.product import headrace, metric, replica
from tests.testbed.proxy import proxy_to
from tests.testbed.streams import assert_finished, open_stream
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize(
    ("gpus", "flags", "expected_size"),
    [
        (1, [], None),
        (4, [], "4"),
        (4, ["--tensor_parallel_size=2"], None),
        (4, ["-tp", "2"], None),
        (8, ["--pipeline-parallel-size", "2"], "4"),
    ],
)
def test_tensor_parallelism_follows_the_gpus_unless_given(gpus, flags, expected_size):
    args = serve_arguments(Path("m"), "s", EngineSettings("demo", tuple(flags), gpus))
    default_args = args[: len(args) - len(flags)]
    assert args[len(default_args) :] == flags
    assert (default_args[-1] if "--tensor-parallel-size" in default_args else None) == expected_size


@pytest.mark.parametrize(
    ("fields", "resumable"),
    [
        ({}, True),
        ({"n": 1, "tools": [], "logprobs": False, "response_format": {"type": "text"}}, True),
        ({"messages": [{"content": [{"type": "text"}]}], "prompt": [1, 2]}, True),
        ({"tools": [{}], "tool_choice": "none"}, True),
        ({"tools": [{}]}, False),
        ({"response_format": {"type": "json_object"}}, False),
        ({"structured_outputs": {"regex": "a"}}, False),
        ({"guided_choice": ["a"]}, False),
        ({"prompt": ["a", "b"]}, False),
        ({"logprobs": 0}, False),
        ({"messages": [{"content": [{"type": "image_url"}]}]}, False),
    ],
)
async def test_only_plain_text_answers_are_resumed(fields, resumable):
    body = await JsonBody.parse(orjson.dumps({"stream": True} | fields))
    assert await can_resume("/v1/chat/completions", body) == resumable


@pytest.fixture
def vllm_metrics():
    """Returns /metrics as a vLLM with two engines writes it, with names that begin alike."""
    registry = CollectorRegistry()
    options = {"labelnames": ["engine", "model_name"], "registry": registry}
    increments = {
        Gauge("vllm:num_requests_running", "Running.", **options): 1,
        Gauge("vllm:num_requests_waiting", "Waiting.", **options): 2,
        Gauge("vllm:num_requests_waiting_by_reason", "By reason.", **options): 7,
        Gauge("vllm:kv_cache_usage_perc", "KV cache usage.", **options): 0.25,
        Counter("vllm:prompt_tokens", "Prefill tokens.", **options): 10,
        Counter("vllm:prompt_tokens_cached", "Cached tokens.", **options): 7,
        Counter("vllm:generation_tokens", "Generated tokens.", **options): 100,
        Counter("http_requests", "Not an engine's metric.", **options): 7,
    }
    latency = Histogram("vllm:inter_token_latency_seconds", "Latency.", buckets=[1], **options)
    for engine in ("0", "1"):
        labels = (engine, 'a "quoted", {odd} name\\')
        for collector, amount in increments.items():
            collector.labels(*labels).inc(amount)
        latency.labels(*labels).observe(0.5)
    return generate_latest(registry).decode()


def test_the_load_is_summed_over_engines(vllm_metrics):
    assert parse_load(vllm_metrics) == VllmLoad(
        running=2, waiting=4, processed_tokens=220, kv_cache_usage=0.5
    )


def test_vllm_metrics_are_exported_unchanged_and_under_their_aliases(vllm_metrics):
    vllm_lines = [line for line in vllm_metrics.splitlines() if "vllm:" in line]
    exported = exported_metrics(vllm_metrics).decode().splitlines()
    assert exported[: len(vllm_lines)] == vllm_lines
    aliases = {
        "vllm:prompt_tokens": "headrace_replica_prompt_tokens",
        "vllm:generation_tokens": "headrace_replica_generated_tokens",
        "vllm:inter_token_latency_seconds": "headrace_replica_time_per_token_seconds",
    }
    assert exported[len(vllm_lines) :] == [
        line.replace(name, alias)
        for line in vllm_lines
        for name, alias in aliases.items()
        if name in line and "_created" not in line and "_cached" not in line
    ]


def test_gpus_that_are_asked_for_and_absent_fail_the_replica():
    result = headrace("serve", "s3://b/m", "--port=0", "--gpus=1")
    assert result.returncode == 1
    assert "does not fall back to the CPU" in result.stderr


def test_a_missing_vllm_is_named_before_any_pull():
    result = headrace(
        "serve", "s3://b/m", "--port=0", "--engine=vllm", env={"HEADRACE_VLLM": "absent"}
    )
    assert "vLLM is not installed" in result.stderr


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


@pytest.fixture
def any_model(tmp_path):
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).write_text("{}")
    return tmp_path


def test_a_driver_that_is_too_old_is_named_with_both_versions(any_model, tmp_path):
    error_line = "RuntimeError: The NVIDIA driver on your system is too old (found version 12020)."
    command = script(tmp_path / "bin/vllm", f"echo '{error_line}'; seq 50; exit 1")
    script(tmp_path / "bin/nvidia-smi", "echo '| Driver Version: 535.54   CUDA Version: 12.2 |'")
    torch = tmp_path / "lib/python3.12/site-packages/torch"
    torch.mkdir(parents=True)
    (torch / "version.py").write_text("cuda: Optional[str] = '13.0'\n")
    env = {"HEADRACE_VLLM": command, "PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    message = headrace("serve", any_model, "--port=0", "--engine=vllm", env=env).stderr
    assert "535.54, which supports CUDA 12.2, is too old for this vLLM's CUDA 13.0" in message
    assert f"Its last lines:\n{error_line}\n39\n" in message


def test_adapters_get_the_room_and_the_rank_that_they_need_unless_the_user_says(tmp_path):
    for name, rank in (("a", 8), ("b", 24)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "adapter_config.json").write_text(f'{{"r": {rank}}}')

    def lora_flags(*flags):
        args = ("--lora-modules", f"a={tmp_path}/a", f"b={tmp_path}/b", *flags)
        return [
            a for a in serve_arguments(tmp_path, "s", EngineSettings("m", args)) if "max-lo" in a
        ]

    assert lora_flags() == ["--max-loras=2", "--max-lora-rank=32"]
    assert lora_flags("--max-loras=1", "--max-lora-rank=64") == [
        "--max-loras=1",
        "--max-lora-rank=64",
    ]


async def test_capacity_and_fit_are_what_vllm_will_make_of_its_flags():
    def engine(*flags):
        engines.append(VllmEngine(EngineSettings("m", flags, memory_limit_bytes=1 << 30), "vllm"))
        return engines[-1]

    engines = []
    assert engine("--max-num-seqs=16", "-dp", "8").capacity == 128
    engine().require_fit(1200 << 20)  # it may be in float32
    with pytest.raises(HeadraceError, match="does not fit"):
        engine("--dtype=float32").require_fit(1200 << 20)
    for each in engines:
        await each.stop()


def test_vllm_finds_the_programs_that_were_installed_beside_it(any_model, tmp_path):
    script(tmp_path / "bin/ninja", "echo the ninja beside vLLM")
    env = {"HEADRACE_VLLM": script(tmp_path / "bin/vllm", "ninja; exit 1")}
    message = headrace("serve", any_model, "--port=0", "--engine=vllm", env=env).stderr
    assert "the ninja beside vLLM" in message


def test_grandchildren_do_not_outlive_a_killed_replica(any_model, tmp_path):
    env = {"HEADRACE_VLLM": script(tmp_path / "vllm", "trap '' TERM; sleep 1000 & wait")}
    with replica(any_model, "--engine=vllm", env=env, wait=False) as server:
        server.wait_until(lambda: server.processes("sleep 1000"), "the grandchild")
        server.process.kill()
        wait_until(lambda: not server.processes(), "every process to end")


def installed_vllm(folder, imports):
    """Installs a stand-in for vLLM that prints how it was run, and returns its environment."""
    info = folder / "vllm-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: vllm")
    (info / "entry_points.txt").write_text("[console_scripts]\nvllm = vllm.cli:main")
    (folder / "vllm").mkdir()
    (folder / "vllm/__init__.py").touch()
    (folder / "vllm/cli.py").write_text(
        f"import os, sys\n{imports}\n"
        "def main():\n"
        "    if '--version' in sys.argv: sys.exit()\n"
        "    print('ran', *sys.argv[1:3], os.environ['VLLM_CACHE_ROOT'])\n"
        "    return 3"
    )
    command = folder / "command"
    command.write_text(f"#!{sys.executable}\nfrom vllm.cli import main\nraise SystemExit(main())")
    command.chmod(0o755)
    return {"HEADRACE_VLLM": str(command), "PYTHONPATH": f"{folder}:{PROJECT}"}


def test_vllm_is_imported_once_and_during_the_pull(bucket, tmp_path, cache_home):
    bucket.put({"m/config.json": b"{}", "m/model.safetensors": bytes(200_000)})
    env = installed_vllm(tmp_path, "print('imported', flush=True)")
    with proxy_to(bucket.server.port) as proxy:
        imported = threading.Event()
        proxy.pace = lambda: lambda size: imported.wait()
        env["AWS_ENDPOINT_URL"] = f"http://{proxy.address}"
        with replica(bucket.uri("m"), "--engine=vllm", env=env, wait=False) as server:
            server.wait_until(lambda: "imported" in server.output, "the imports")
            assert server.http.get("/status").json()["phase"] == "pulling"
            imported.set()
            assert server.process.wait(timeout=300) == 1
            (folder,) = cache_home.glob("**/files")
            (compiled,) = cache_home.glob("headrace/compiled/*")
            ran = f"ran serve {folder} {compiled}"
            assert server.output.endswith(f"exited with 3. Its last lines:\nimported\n{ran}\n")


def test_a_launcher_that_crashes_falls_back_to_plain_vllm(any_model, tmp_path):
    env = installed_vllm(tmp_path, "if sys.argv[0].endswith('.py'): os.kill(os.getpid(), 9)")
    output = headrace("serve", any_model, "--port=0", "--engine=vllm", env=env).stderr
    assert "launcher was killed by SIGKILL; starting plain `vllm serve`" in output
    assert f"exited with 3. Its last lines:\nran serve {any_model} " in output


def real_vllm(model, *flags, wait=True):
    args = ["--engine=vllm", "--", *vllm.FLAGS, *flags]
    return replica(model, *args, env=vllm.environment(), wait=wait)


@pytest.mark.slow
def test_vllm_is_signalled_only_after_the_drain(tiny_model):
    with real_vllm(tiny_model) as server:
        assert metric(server.url, "vllm:num_requests_running") == 0
        assert metric(server.url, "headrace_replica_generated_tokens_total") == 0
        assert metric(server.url, "headrace_replica_time_per_token_seconds_count") == 0
        for path in ("/reset_prefix_cache", "/sleep", "/invocations"):
            assert server.http.post(path, json={}).status_code == 404
        assert server.http.get("/status").json()["chat"]
        assert server.openai.models.list().data[0].max_model_len == 1024
        with open_stream(server.http, max_tokens=1000, ignore_eos=True) as stream:
            server.process.terminate()
            assert_finished(stream)
        assert server.process.wait(timeout=300) == 0
        wait_until(lambda: not server.processes(), "every process to end")


@pytest.mark.slow
def test_when_vllm_dies_the_replica_fails_with_its_last_lines(tiny_model):
    with real_vllm(tiny_model) as server:
        (child,) = server.processes("launcher.py")
        with open_stream(server.http, max_tokens=1000, ignore_eos=True) as stream:
            child.send_signal(signal.SIGKILL)
            assert "vLLM stopped" in list(stream)[-1]["error"]["message"]
        assert server.process.wait(timeout=300) == 1
        _, _, lines = server.output.partition("error: vLLM was killed by SIGKILL. Its last lines:")
        assert "APIServer" in lines


@pytest.mark.slow
def test_a_flag_that_vllm_rejects_is_reported(tiny_model):
    with real_vllm(tiny_model, "--no-such-flag", wait=False) as server:
        assert server.process.wait(timeout=300) == 1
        assert "unrecognized arguments: --no-such-flag" in server.output.partition("last lines")[2]


@pytest.mark.slow
def test_vllm_does_not_outlive_a_killed_replica(tiny_model):
    with real_vllm(tiny_model, wait=False) as server:
        server.wait_until(lambda: server.processes("launcher.py"), "the launcher")
        server.process.kill()
        wait_until(lambda: not server.processes(), "every process to end")
