"""Tests the manifest that `headrace init` writes."""

import json
from contextlib import suppress

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from headrace_core.errors import BadInput
from manifests.kinds.inference_service.scaffold import name_from_uri, scaffold_manifest
from tests.testbed.product import headrace


@pytest.mark.heavy
def test_init_writes_a_clean_manifest_and_overwrites_nothing(tmp_path):
    file = tmp_path / "first.yaml"
    assert headrace("init", file, "--weights=s3://b/Llama-3.1/", "--gpus=2").returncode == 0
    (checked,) = json.loads(headrace("check", "-", "--json", input=file.read_text()).stdout)
    assert (checked["name"], checked["storage_uri"]) == ("llama-3-1", "s3://b/Llama-3.1/")
    assert (checked["max_replicas"], checked["warnings"]) == (3, [])
    second_init = headrace("init", file)
    assert second_init.returncode == 2 and "exists already" in second_init.stderr
    assert "nvidia.com/gpu: 2" in file.read_text()


@given(st.text("a1 :#{}'\"\n/-é\x85", max_size=12))
def test_any_uri_is_written_as_text_or_refused(tail):
    uri = f"s3://b/{tail}"
    with suppress(BadInput):
        written = yaml.safe_load(scaffold_manifest(name_from_uri(uri), uri, 0, 1, 2, 2))
        assert written["spec"]["predictor"]["model"]["storageUri"] == uri
