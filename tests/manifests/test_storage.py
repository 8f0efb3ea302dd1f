"""storageUris, the flags that name a model, and adapters."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace_core.errors import BadField
from manifests.kinds.inference_service.interpret import parse_service
from manifests.parse.adapters import adapter_paths, mount_adapters
from manifests.parse.vllm_flags import for_vllm
from tests.manifests.test_kube import account, env, pod, secret
from tests.testbed.product import manifest


def several(*entries, args=()):
    uris = [{"uri": uri} | ({"mountPath": path} if path else {}) for uri, path in entries]
    return manifest(uri="", model={"args": list(args)}, storageUris=uris)


def flagged(*args, uri="s3://b/m"):
    return parse_service(manifest(uri=uri, model={"args": list(args)}))


BASE, TUNED = "s3://b/base", "s3://b/tuned"


@pytest.mark.parametrize(
    ("entries", "args"),
    [
        ([(BASE, "/mnt/models/base"), (TUNED, "")], []),
        ([(TUNED, "/mnt/extra"), (BASE, "")], []),
        ([(TUNED, "/mnt/models/sql"), (BASE, "")], ["--lora-modules", "sql=/mnt/models/sql"]),
        ([(TUNED, ""), (BASE, "/mnt/models/base")], ["--lora-modules=sql=/mnt/models"]),
        ([(TUNED, ""), (BASE, "/mnt/base/")], ["--model_dir", "/mnt/base"]),
    ],
)
def test_the_model_is_found_among_storage_uris(entries, args):
    service = parse_service(several(*entries, args=args))
    assert (service.storage_uri, [mount.uri for mount in service.mounts]) == (BASE, [TUNED])


def test_one_entry_is_the_same_as_a_storage_uri():
    assert parse_service(several((BASE, ""))) == parse_service(manifest(uri=BASE))


def test_a_guess_and_an_unused_entry_are_warned_of():
    guess, unused = parse_service(several((BASE, "/mnt/models/base"), (TUNED, ""))).warnings
    assert f"taken to be {BASE}" in guess and "--lora-modules=NAME=/mnt/models" in unused


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([(BASE, ""), (TUNED, "/mnt/models/")], r"\[1\].mountPath: .* is taken"),
        ([(BASE, "/mnt/../etc")], "must be a folder of its own"),
        ([(BASE, "/")], "must be a folder of its own"),
        ([(BASE, "/tmp")], "must be a folder of its own"),
        ([("pvc://c", ""), (TUNED, "/mnt/models/a")], "read-only; mount it beside"),
        ([(BASE, ""), ("gs://b/a", "/mnt/a")], r"\[1\].uri: .*gcloud storage cp"),
    ],
)
def test_entries_that_cannot_be_mounted_are_refused(entries, message):
    with pytest.raises(BadField, match=message):
        parse_service(several(*entries))


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("oci://registry.example.com/m:1", "podman cp.*headrace push"),
        ("modelscope://a/b", "with hf://"),
        ("https://huggingface.co/org/model/tree/main", "write hf://org/model$"),
        ("https://me:hidden@example.com/m.zip?sig=hidden", "download and unpack"),
        ("s3://b/${MODEL}", "never filled in"),
    ],
)
def test_other_addresses_are_refused_with_the_way_round(uri, message):
    with pytest.raises(BadField, match=message) as refusal:
        flagged(uri=uri)
    assert "hidden" not in str(refusal.value)


def test_flags_may_name_the_model():
    assert flagged("--model", "org/m", "--revision=v2", uri="").storage_uri == "hf://org/m:v2"
    assert flagged("--model_id=/data/m", uri="").storage_uri == "/data/m"
    assert flagged("--model_dir=/mnt/models/") == flagged()
    assert flagged("--model=/mnt/models/v2/hf").subfolder == "v2/hf"
    assert "org/m in args is ignored" in flagged("--model=org/m").warnings[0]
    with pytest.raises(BadField, match="storageUri: is missing"):
        flagged("--model=/mnt/models", uri="")


def test_our_flags_may_refer_to_variables():
    model = {"args": ["--model_id=$(ID)"], "env": [{"name": "ID", "value": "org/m"}]}
    assert parse_service(manifest(uri="", model=model)).storage_uri == "hf://org/m"


def test_adapters_from_s3_become_mounts_in_every_form_of_the_flag():
    as_json = json.dumps({"name": "b", "path": "s3://b/b", "base_model_name": "demo"})
    service = flagged("--lora_modules", "a=s3://b/a", as_json, "--lora-modules=c=/mnt/models/c")
    assert service.adapters == ("a", "b", "c")
    mounts = dict(service.mounts)
    sources = {
        name: mounts.get(path, path) for name, path in adapter_paths(service.engine_args).items()
    }
    assert sources == {"a": "s3://b/a", "b": "s3://b/b", "c": "/mnt/models/c"}
    flags = for_vllm(service.engine_args)
    assert flags[:2] == ["--enable-lora", "--lora-modules"] and len(flags) == 5
    assert json.loads(flags[3])["base_model_name"] == "demo"
    assert service.revision != flagged(*service.engine_args).revision


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["s3://b/a"], "give NAME=PATH"),
        (["a=/x b=/y"], "one an item"),
        (["a=/x", "a=/y"], "two adapters"),
        (["demo=/x"], "the model's own name"),
        (["a=gs://b/a"], "use s3://"),
    ],
)
def test_wrong_adapters_are_refused(values, message):
    with pytest.raises(BadField, match=message):
        flagged("--lora-modules", *values)


@given(
    st.lists(st.lists(st.sampled_from([*'a=,{}" ', "s3://b/", '"name":', '"path":']), max_size=6))
)
def test_mounting_keeps_every_adapter_or_refuses(parts):
    args = ["--lora-modules", *map("".join, parts)]
    with suppress(BadField):
        mounted, _ = mount_adapters(args, ())
        assert len(adapter_paths(mounted)) == len(list(filter(None, args[1:])))
        assert not any("://" in path for path in adapter_paths(mounted).values())


def test_vllm_gets_none_of_kserve_s_own_flags():
    service = flagged("--task", "text_embedding", "--enable_docs_url=True", "--dtype=half")
    assert for_vllm(service.engine_args) == ["--runner=pooling", "--convert=embed", "--dtype=half"]
    assert service.warnings[0].startswith("--enable-docs-url is ignored")
    with pytest.raises(BadField, match="'fill_mask' has no route"):
        flagged("--task=fill_mask")


def test_a_pod_mounts_one_claim_once_and_pulls_the_rest_with_its_credentials():
    entries = ("pvc://c/base", ""), ("pvc://c/sql", "/mnt/sql"), (TUNED, "/mnt/tuned")
    spec = pod(several(*entries), account(secrets=["s3"]), secret())
    (container,) = spec["containers"]
    mounts = {mount["mountPath"]: mount for mount in container["volumeMounts"]}
    assert [mounts[path]["subPath"] for path in ("/mnt/models", "/mnt/sql")] == ["base", "sql"]
    assert sum("persistentVolumeClaim" in volume for volume in spec["volumes"]) == 1
    assert {mount["name"] for mount in mounts.values()} == {v["name"] for v in spec["volumes"]}
    assert f"--mount=/mnt/tuned={TUNED}" in container["args"] and "/mnt/tuned" in mounts
    assert container["args"][-2:] == ["--", "/mnt/models"]
    assert "AWS_SECRET_ACCESS_KEY" in env(spec)
