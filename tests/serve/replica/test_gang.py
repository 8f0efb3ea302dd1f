"""Tests gangs of real processes, with each rank on a loopback address of its own."""

import json
import os
import signal
import subprocess
import time
from contextlib import ExitStack

import httpx
import pytest

from manifests.kinds.inference_service.interpret import parse_inference_service
from manifests.render.credentials import Credentials
from manifests.render.pod import PodContext, pod_spec
from manifests.render.settings import Settings
from serve.engines.engine import EngineSettings
from serve.engines.vllm.engine import serve_arguments
from tests.manifests.builders import gang as gang_manifest
from tests.testbed import vllm
from tests.testbed.jobs import loopback_only
from tests.testbed.product import HEADRACE
from tests.testbed.streams import assert_finished, open_stream
from tests.testbed.waiting import free_port, wait_until

pytestmark = pytest.mark.heavy


class Gang:
    """Starts the ranks of one gang as `headrace serve` processes, and queries them."""

    def __init__(self, stack, size, *args, env=None):
        self.hosts, self.port = [f"127.0.0.{rank + 1}" for rank in range(size)], free_port()
        self.http = stack.enter_context(httpx.Client(base_url=self.url(0), timeout=180))
        self._stack, self._args, self._env = stack, args, env or {}

    def url(self, rank):
        return f"http://{self.hosts[rank]}:{self.port}"

    def start(self, rank, uri="s3://models/demo"):
        rank_env = {"HEADRACE_RANK": str(rank), "HEADRACE_HOSTS": ",".join(self.hosts)}
        options = ["--gang", "--name=demo", f"--host={self.hosts[rank]}", f"--port={self.port}"]
        command = [*HEADRACE, "serve", str(uri), *options, *self._args]
        process = subprocess.Popen(command, env=os.environ | self._env | rank_env)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def status(self, rank=0):
        return httpx.get(f"{self.url(rank)}/status").json()

    def wait_for_phase(self, phase, rank=0):
        wait_until(lambda: self.status(rank)["phase"] == phase, f"rank {rank} to be {phase}", 500)

    def complete(self, **fields):
        return self.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 2} | fields)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def test_a_gang_serves_only_when_complete_and_fails_with_any_rank(stack, capfd):
    gang = Gang(stack, 3, "--engine=synthetic")
    ranks = [gang.start(0), gang.start(1)]
    for rank in (0, 1):
        gang.wait_for_phase("loading", rank)
    assert gang.complete().status_code == 503
    ranks.append(gang.start(2))
    gang.wait_for_phase("ready")
    gang.wait_for_phase("ready", 1)
    assert gang.complete().status_code == 200

    ranks[2].kill()
    assert [rank.wait(timeout=300) for rank in ranks[:2]] == [1, 1]
    assert "rank 0 failed: rank 2 was lost" in capfd.readouterr().err


def test_a_ranks_start_time_leaves_out_its_wait_for_the_others(stack):
    gang = Gang(stack, 2, "--engine=synthetic")
    launched_s = time.monotonic()
    gang.start(0)
    gang.wait_for_phase("loading")
    assert gang.status()["start_s"] is None
    alone_since_s = time.monotonic()
    gang.start(1)
    wait_until(lambda: gang.status(1), "the follower to answer")
    alone_s = time.monotonic() - alone_since_s
    gang.wait_for_phase("ready")
    assert 0 < gang.status()["start_s"] < time.monotonic() - launched_s - alone_s


def test_a_follower_that_gets_sigterm_stays_until_the_leader_has_drained(stack):
    gang = Gang(stack, 2, "--engine=synthetic")
    leader, follower = gang.start(0), gang.start(1)
    gang.wait_for_phase("ready", 1)
    gang.wait_for_phase("ready")
    follower.send_signal(signal.SIGSTOP)
    wait_until(lambda: gang.status()["stalled"], "the leader to report a stall")
    follower.send_signal(signal.SIGCONT)
    with open_stream(gang.http, "demo", max_tokens=150) as stream:
        follower.terminate()
        assert_finished(stream)
    assert (leader.wait(timeout=300), follower.wait(timeout=300)) == (0, 0)


@pytest.mark.slow
def test_ranks_with_different_weights_do_not_serve(stack, tiny_model, tmp_path, capfd):
    from tests.testbed.models import save_tiny

    gang = Gang(stack, 2, "--engine=transformers")
    ranks = [gang.start(0, tiny_model), gang.start(1, save_tiny(tmp_path, num_hidden_layers=1))]
    assert [rank.wait(timeout=300) for rank in ranks] == [1, 1]
    assert "has other weights" in capfd.readouterr().err


_PARSE_SCRIPT = """
import json, sys
from vllm import AsyncEngineArgs
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser, serve = FlexibleArgumentParser(), ServeSubcommand()
serve.subparser_init(parser.add_subparsers(dest="subparser"))
for words in json.loads(sys.argv[1]):
    serve.validate(args := parser.parse_args(words))
    args.model = args.model_tag
    config = AsyncEngineArgs.from_cli_args(args).create_engine_config(headless=args.headless)
    sizes = config.parallel_config
    print("parsed", args.headless, sizes.node_rank, sizes.master_addr, sizes.local_world_size)
"""


@pytest.mark.slow
def test_the_official_vllm_takes_the_flags_of_each_rank(tiny_model):
    service = parse_inference_service(gang_manifest(2, 2, 2))
    container = pod_spec(service, PodContext(Settings(), Credentials()))["containers"][0]
    flags = tuple(container["args"][container["args"].index("--") + 2 :])
    ranks = [EngineSettings("demo", flags, 2, rank=n, hosts=("a.b", "c.b")) for n in (0, 1)]
    commands = json.dumps([serve_arguments(tiny_model, "/tmp/s", rank) for rank in ranks])
    command = [vllm.COMMAND.with_name("python"), "-c", _PARSE_SCRIPT, commands]
    with loopback_only():
        result = subprocess.run(
            command, env=os.environ | vllm.environment(), capture_output=True, text=True
        )
    parsed = [line for line in result.stdout.splitlines() if line.startswith("parsed")]
    assert parsed == ["parsed False 0 a.b 2", "parsed True 1 a.b 2"], result.stderr


@pytest.mark.slow
def test_two_real_vllm_ranks_answer_together_and_fail_together(stack, real_model):
    env = vllm.cpu_build_environment()
    stack.enter_context(loopback_only())
    flags = [
        "--pipeline-parallel-size=2",
        "--enforce-eager",
        "--max-model-len=512",
        "--dtype=float32",
    ]
    worker = "--worker-cls=tests.testbed.vllm_pipeline_worker.Worker"
    gang = Gang(stack, 2, "--engine=vllm", "--", *flags, worker, env=env)
    leader, follower = gang.start(0, real_model), gang.start(1, real_model)
    wait_until(lambda: leader.poll() or gang.status()["phase"] == "ready", "the gang", 500)
    answer = gang.complete(model="demo", prompt="The capital of France is", temperature=0)
    assert "Paris" in answer.json()["choices"][0]["text"]
    follower.kill()
    assert leader.wait(timeout=300) == 1
