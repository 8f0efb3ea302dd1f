"""`headrace init` and `check`, and manifests through a pipe."""

import json
import subprocess
from contextlib import suppress

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from headrace.cli.check import check
from headrace_core.errors import BadInput
from manifests.kinds.inference_service.scaffold import name_for, scaffold_manifest
from tests.testbed.product import HEADRACE, headrace, manifest, write


@pytest.mark.heavy
def test_a_first_manifest_is_clean_and_overwrites_nothing(tmp_path):
    file = tmp_path / "first.yaml"
    assert headrace("init", file, "--weights=s3://b/Llama-3.1/", "--gpus=2").returncode == 0
    (checked,) = json.loads(headrace("check", "-", "--json", input=file.read_text()).stdout)
    assert (checked["name"], checked["storage_uri"]) == ("llama-3-1", "s3://b/Llama-3.1/")
    assert (checked["max_replicas"], checked["warnings"]) == (3, [])
    again = headrace("init", file)
    assert again.returncode == 2 and "exists already" in again.stderr
    assert "nvidia.com/gpu: 2" in file.read_text()


@pytest.mark.heavy
@pytest.mark.parametrize("path", ["-", "/dev/stdin"])
def test_a_pipe_serves_a_command_that_reads_twice(path):
    piped = scaffold_manifest("piped", "s3://b/m", 0, 1, 1, 2).encode("utf-16")
    done = subprocess.run([*HEADRACE, "render", path], input=piped, capture_output=True, check=True)
    assert b"name: piped-predictor" in done.stdout


def test_check_shows_no_token_that_stands_in_a_flag(tmp_path, capsys):
    args = ["--hf_token", "hidden", "--max-num-batched-tokens=64"]
    check([write(tmp_path / "m.yaml", manifest(model={"args": args}))])
    assert "auto --hf_token ... --max-num-batched-tokens=64" in capsys.readouterr().out


@given(st.text("a1 :#{}'\"\n/-é\x85", max_size=12))
def test_any_address_is_written_as_text_or_refused(tail):
    uri = f"s3://b/{tail}"
    with suppress(BadInput):
        written = yaml.safe_load(scaffold_manifest(name_for(uri), uri, 0, 1, 2, 2))
        assert written["spec"]["predictor"]["model"]["storageUri"] == uri
