"""Tests storageUris, and the flags that name a model."""

import pytest

from headrace_core.errors import BadField
from manifests.kinds.inference_service.interpret import parse_inference_service
from tests.manifests.builders import BASE, TUNED, parse_with_args, with_storage_uris
from tests.testbed.product import manifest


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
    service = parse_inference_service(with_storage_uris(*entries, args=args))
    assert (service.storage_uri, [mount.uri for mount in service.mounts]) == (BASE, [TUNED])


def test_one_entry_is_the_same_as_a_storage_uri():
    assert parse_inference_service(with_storage_uris((BASE, ""))) == parse_inference_service(
        manifest(uri=BASE)
    )


def test_a_guessed_model_and_an_unused_entry_get_warnings():
    guess, unused = parse_inference_service(
        with_storage_uris((BASE, "/mnt/models/base"), (TUNED, ""))
    ).warnings
    assert f"taken to be {BASE}" in guess and "--lora-modules=NAME=/mnt/models" in unused


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([(BASE, ""), (TUNED, "/mnt/models/")], r"\[1\].mountPath: .* is taken"),
        ([(BASE, "/mnt/../etc")], "must be a folder of its own"),
        ([(BASE, "/")], "must be a folder of its own"),
        ([(BASE, "/tmp")], "must be a folder of its own"),
        ([("pvc://c", ""), (TUNED, "/mnt/models/a")], "read-only; mount it beside"),
        ([(BASE, ""), ("hdfs://b/a", "/mnt/a")], r"\[1\].uri: .*hdfs dfs -get"),
    ],
)
def test_entries_that_cannot_be_mounted_are_refused(entries, message):
    with pytest.raises(BadField, match=message):
        parse_inference_service(with_storage_uris(*entries))


def test_flags_may_name_the_model():
    assert (
        parse_with_args("--model", "org/m", "--revision=v2", uri="").storage_uri == "hf://org/m:v2"
    )
    assert parse_with_args("--model_id=/data/m", uri="").storage_uri == "/data/m"
    assert parse_with_args("--model_dir=/mnt/models/") == parse_with_args()
    assert parse_with_args("--model=/mnt/models/v2/hf").subfolder == "v2/hf"
    assert "org/m in args is ignored" in parse_with_args("--model=org/m").warnings[0]
    with pytest.raises(BadField, match="storageUri: is missing"):
        parse_with_args("--model=/mnt/models", uri="")


def test_model_id_names_the_weights():
    args = ["--model_id=org/model", "--model_revision=v2"]
    assert (
        parse_inference_service(manifest(uri="", model={"args": args})).storage_uri
        == "hf://org/model:v2"
    )
