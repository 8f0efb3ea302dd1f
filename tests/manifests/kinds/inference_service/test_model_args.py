"""Tests how the command line of the model's container is read."""

import pytest

from headrace.cli.check import check
from manifests.kinds.inference_service.interpret import parse_inference_service
from manifests.kinds.inference_service.model_args import server_flags
from manifests.kinds.inference_service.server_inputs import ServerInputs, no_objects
from manifests.parse.schema import Container
from tests.testbed.product import manifest, write


def flags_of(server):
    return server_flags(server, ServerInputs(server.to_object(), {}, {}, no_objects), (), [])


def test_the_flags_that_headrace_reads_may_refer_to_variables():
    model = {"args": ["--model_id=$(ID)"], "env": [{"name": "ID", "value": "org/m"}]}
    assert parse_inference_service(manifest(uri="", model=model)).storage_uri == "hf://org/m"


@pytest.mark.parametrize(
    ("command", "args", "flags"),
    [
        (["vllm", "serve", "org/m"], ["--seed", "1"], ["--model=org/m", "--seed", "1"]),
        ([], ["org/m", "-tp", "2"], ["--model=org/m", "-tp", "2"]),
        ([], ["--model", "org/m"], ["--model", "org/m"]),
        (
            ["/bin/bash", "-c", 'cd /\nexec vllm serve /m \\\n --a "b c" --n $N "$@" | cat', "--"],
            ["--seed", "1"],
            ["--model=/m", "--a", "b c", "--seed", "1"],
        ),
    ],
)
def test_the_flags_of_a_custom_container_are_found_in_its_command(command, args, flags):
    assert flags_of(Container(image="vllm", command=command, args=args)) == flags


def test_of_an_unknown_server_only_the_flags_that_name_the_model_are_kept():
    server = Container(image="other", args=["--model-id=org/m", "--max-batch=4"])
    assert flags_of(server) == ["--model-id=org/m"]


def test_check_hides_a_token_in_a_flag(tmp_path, capsys):
    args = ["--hf_token", "hidden", "--max-num-batched-tokens=64"]
    check([write(tmp_path / "m.yaml", manifest(model={"args": args}))])
    assert "auto --hf_token ... --max-num-batched-tokens=64" in capsys.readouterr().out


def test_kserve_flags_are_read_and_the_rest_go_to_the_engine():
    args = ["--model_name=chat", "--backend", "huggingface", "--max_length=9", "--seed", "-1"]
    service = parse_inference_service(manifest(model={"args": [*args, "--port=1"]}))
    assert (service.served_name, service.engine) == ("chat", "transformers")
    assert service.engine_args == ("--max-model-len", "9", "--seed", "-1")
    assert service.warnings[0].startswith("--port is ignored")
