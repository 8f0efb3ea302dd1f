"""Tests how LoRA adapters are read and mounted."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace_core.errors import BadField
from manifests.parse.adapters import adapter_paths, mount_adapters
from manifests.parse.kserve_to_vllm import to_vllm_args
from tests.manifests.builders import parse_with_args


def test_adapters_from_s3_become_mounts_in_every_form_of_the_flag():
    as_json = json.dumps({"name": "b", "path": "s3://b/b", "base_model_name": "demo"})
    service = parse_with_args(
        "--lora_modules", "a=s3://b/a", as_json, "--lora-modules=c=/mnt/models/c"
    )
    assert service.adapters == ("a", "b", "c")
    mounts = dict(service.mounts)
    sources = {
        name: mounts.get(path, path) for name, path in adapter_paths(service.engine_args).items()
    }
    assert sources == {"a": "s3://b/a", "b": "s3://b/b", "c": "/mnt/models/c"}
    flags = to_vllm_args(service.engine_args)
    assert flags[:2] == ["--enable-lora", "--lora-modules"] and len(flags) == 5
    assert json.loads(flags[3])["base_model_name"] == "demo"
    assert service.revision != parse_with_args(*service.engine_args).revision


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["s3://b/a"], "give NAME=PATH"),
        (["a=/x b=/y"], "one an item"),
        (["a=/x", "a=/y"], "two adapters"),
        (["demo=/x"], "the model's own name"),
        (["a=hdfs://b/a"], "use s3://"),
    ],
)
def test_wrong_adapters_are_refused(values, message):
    with pytest.raises(BadField, match=message):
        parse_with_args("--lora-modules", *values)


@given(
    st.lists(st.lists(st.sampled_from([*'a=,{}" ', "s3://b/", '"name":', '"path":']), max_size=6))
)
def test_mounting_keeps_every_adapter_or_refuses(parts):
    args = ["--lora-modules", *map("".join, parts)]
    with suppress(BadField):
        mounted, _ = mount_adapters(args, ())
        assert len(adapter_paths(mounted)) == len(list(filter(None, args[1:])))
        assert not any("://" in path for path in adapter_paths(mounted).values())
