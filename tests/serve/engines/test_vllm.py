import os
import signal
import sys
import threading
from pathlib import Path

import pytest

from serve.engines.engine import EngineSettings
from serve.engines.vllm.engine import serve_arguments
from serve.engines.vllm.resume import can_resume
from tests.testbed import PROJECT, vllm
from tests.testbed.product import headrace, metric, replica
from tests.testbed.proxy import proxy_to
from tests.testbed.streams import assert_finished, open_stream
from tests.testbed.waiting import wait_until


@pytest.mark.parametrize(
    ("gpus", "flags", "added"),
    [
        (1, [], None),
        (4, [], "4"),
        (4, ["--tensor_parallel_size=2"], None),
        (4, ["-tp", "2"], None),
        (8, ["--pipeline-parallel-size", "2"], "4"),
    ],
)
def test_tensor_parallelism_follows_the_gpus_unless_given(gpus, flags, added):
    args = serve_arguments(Path("m"), "s", EngineSettings("demo", tuple(flags), gpus))
    ours = args[: len(args) - len(flags)]
    assert args[len(ours) :] == flags
    assert (ours[-1] if "--tensor-parallel-size" in ours else None) == added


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
def test_only_plain_text_answers_are_resumed(fields, resumable):
    assert can_resume("/v1/chat/completions", {"stream": True} | fields) == resumable


def test_gpus_that_are_asked_for_and_absent_fail_the_replica():
    done = headrace("serve", "s3://b/m", "--port=0", "--gpus=1")
    assert done.returncode == 1
    assert "does not fall back to the CPU" in done.stderr


def test_a_missing_vllm_is_named_before_any_pull():
    done = headrace(
        "serve", "s3://b/m", "--port=0", "--engine=vllm", env={"HEADRACE_VLLM": "absent"}
    )
    assert "vLLM is not installed" in done.stderr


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
    complaint = "RuntimeError: The NVIDIA driver on your system is too old (found version 12020)."
    command = script(tmp_path / "bin/vllm", f"echo '{complaint}'; seq 50; exit 1")
    script(tmp_path / "bin/nvidia-smi", "echo '| Driver Version: 535.54   CUDA Version: 12.2 |'")
    (torch := tmp_path / "lib/python3.12/site-packages/torch").mkdir(parents=True)
    (torch / "version.py").write_text("cuda: Optional[str] = '13.0'\n")
    env = {"HEADRACE_VLLM": command, "PATH": f"{tmp_path}/bin:{os.environ['PATH']}"}
    message = headrace("serve", any_model, "--port=0", "--engine=vllm", env=env).stderr
    assert "535.54, which supports CUDA 12.2, is too old for this vLLM's CUDA 13.0" in message
    assert f"Its last lines:\n{complaint}\n39\n" in message


def test_grandchildren_do_not_outlive_a_killed_replica(any_model, tmp_path):
    env = {"HEADRACE_VLLM": script(tmp_path / "vllm", "trap '' TERM; sleep 1000 & wait")}
    with replica(any_model, "--engine=vllm", env=env, wait=False) as server:
        server.wait_until(lambda: server.processes("sleep 1000"))
        server.process.kill()
        wait_until(lambda: not server.processes(), "every process to end")


def installed_vllm(folder, imports):
    """A package that prints how it was run, installed as pip would. Returns its environment."""
    (info := folder / "vllm-1.dist-info").mkdir()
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


@pytest.mark.heavy
def test_vllm_is_imported_once_and_during_the_pull(bucket, tmp_path, cache_home):
    bucket.put({"m/config.json": b"{}", "m/model.safetensors": bytes(200_000)})
    env = installed_vllm(tmp_path, "print('imported', flush=True)")
    with proxy_to(bucket.server.port) as proxy:
        imported = threading.Event()
        proxy.pace = lambda: lambda size: imported.wait()
        env["AWS_ENDPOINT_URL"] = f"http://{proxy.address}"
        with replica(bucket.uri("m"), "--engine=vllm", env=env, wait=False) as server:
            server.wait_until(lambda: "imported" in server.output)
            assert server.http.get("/status").json()["phase"] == "pulling"
            imported.set()
            assert server.process.wait() == 1
            (folder,) = cache_home.glob("**/files")
            ran = f"ran serve {folder} {cache_home}/headrace/vllm"
            assert server.output.endswith(f"exited with 3. Its last lines:\nimported\n{ran}\n")


@pytest.mark.heavy
def test_a_launcher_that_crashes_gives_way_to_plain_vllm(any_model, tmp_path):
    env = installed_vllm(tmp_path, "if sys.argv[0].endswith('.py'): os.kill(os.getpid(), 9)")
    output = headrace("serve", any_model, "--port=0", "--engine=vllm", env=env).stderr
    assert "launcher was killed by SIGKILL; starting plain `vllm serve`" in output
    assert f"exited with 3. Its last lines:\nran serve {any_model} " in output


def real_vllm(model, *flags, wait=True):
    args = ["--engine=vllm", "--", *vllm.FLAGS, *flags]
    return replica(model, *args, env=vllm.environment(), wait=wait)


@pytest.mark.heavy
def test_vllm_is_signalled_only_after_the_drain(tiny_model):
    with real_vllm(tiny_model) as server:
        assert metric(server.url, "vllm:num_requests_running") == 0
        for path in ("/tokenize", "/sleep", "/invocations"):
            assert server.http.post(path, json={}).status_code == 404
        with open_stream(server.http, max_tokens=1000, ignore_eos=True) as rest:
            server.process.terminate()
            assert_finished(rest)
        assert server.process.wait() == 0
        wait_until(lambda: not server.processes(), "every process to end")


@pytest.mark.slow
def test_when_vllm_dies_the_replica_fails_with_its_last_lines(tiny_model):
    with real_vllm(tiny_model) as server:
        (child,) = (p for p in server.processes("launcher.py") if p.name() != "sh")
        with open_stream(server.http, max_tokens=1000, ignore_eos=True) as rest:
            child.send_signal(signal.SIGKILL)
            assert "vLLM stopped" in list(rest)[-1]["error"]["message"]
        assert server.process.wait() == 1
        _, _, lines = server.output.partition("error: vLLM was killed by SIGKILL. Its last lines:")
        assert "APIServer" in lines


@pytest.mark.slow
def test_a_flag_that_vllm_rejects_is_reported(tiny_model):
    with real_vllm(tiny_model, "--no-such-flag", wait=False) as server:
        assert server.process.wait() == 1
        assert "unrecognized arguments: --no-such-flag" in server.output.partition("last lines")[2]


@pytest.mark.slow
def test_vllm_does_not_outlive_a_killed_replica(tiny_model):
    with real_vllm(tiny_model, wait=False) as server:
        server.wait_until(lambda: server.processes("launcher.py"))
        server.process.kill()
        wait_until(lambda: not server.processes(), "every process to end")
