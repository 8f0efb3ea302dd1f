"""Tests where API keys are read from, and that none leaks."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace_core.errors import BadField, BadInput
from manifests.kinds.inference_service.api_key_sources import (
    API_KEYS_FILE_ANNOTATION,
    API_KEYS_SECRET_ANNOTATION,
    may_change_api_keys,
)
from manifests.kinds.inference_service.interpret import parse_inference_service
from manifests.kinds.inference_service.server_inputs import no_objects
from manifests.read import read_service_specs
from manifests.render.children import RevisionRecord
from manifests.spec import KeySources
from serve.protocol import token_digest
from tests.manifests.builders import annotated
from tests.testbed.product import headrace, manifest, write

KEY = "sk-hush"
INLINE_SOURCES = KeySources(digests=(token_digest(KEY),))
SECRET_KEY_REF = {"valueFrom": {"secretKeyRef": {"name": "keys", "key": "mine"}}}
SECRET_SOURCES = KeySources(secrets=(("keys", "mine"),))
AUTH = {"security.opendatahub.io/enable-auth": "True"}


def custom_container(**container):
    return manifest() | {"spec": {"predictor": {"containers": [{"image": "mine", **container}]}}}


@pytest.mark.parametrize(
    ("body", "sources"),
    [
        (manifest(model={"args": ["--api-key", KEY]}), INLINE_SOURCES),
        (annotated(AUTH, model={"args": [f"--api_key={KEY}"]}), INLINE_SOURCES),
        (manifest(model={"env": [{"name": "VLLM_API_KEY", "value": KEY}]}), INLINE_SOURCES),
        (manifest(model={"env": [{"name": "VLLM_API_KEY", **SECRET_KEY_REF}]}), SECRET_SOURCES),
        (
            manifest(model={"args": ["--api-key=$(K)"], "env": [{"name": "K", **SECRET_KEY_REF}]}),
            SECRET_SOURCES,
        ),
        (annotated({API_KEYS_SECRET_ANNOTATION: "keys"}), KeySources(secrets=(("keys", ""),))),
        (
            manifest(annotations=AUTH | {API_KEYS_SECRET_ANNOTATION: "a"}),
            KeySources(secrets=(("a", ""),)),
        ),
    ],
)
def test_keys_reach_no_replica_revision_hash_or_record(body, sources):
    service, open_service = parse_inference_service(body), parse_inference_service(manifest())
    assert (service.key_sources, service.revision) == (sources, open_service.revision)
    text = RevisionRecord.new(body, service, {}).to_text()
    assert KEY not in repr(service) + text
    record = RevisionRecord.from_object(
        {"metadata": {"annotations": {"headrace.dev/record": text}}}
    )
    assert (parse_inference_service(record.manifest), record.key_sources) == (open_service, sources)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (annotated(AUTH), "would be open"),
        (annotated({API_KEYS_SECRET_ANNOTATION: f"other/{KEY}"}), "own namespace"),
        (annotated({API_KEYS_FILE_ANNOTATION: ""}), "path of a file"),
        (annotated({"headrace.dev/api-key-secret": "keys"}), f"write {API_KEYS_SECRET_ANNOTATION}"),
        (manifest(model={"args": ["--api-key"]}), "is empty"),
        (manifest(model={"args": [f"--api-key {KEY}"]}), "write --api-key=KEY"),
        (manifest(model={"args": [f"--api-key={KEY} é"]}), "without spaces"),
        (manifest(model={"args": ["--api-key=$(ABSENT)"]}), "NAME under env"),
        (manifest(model={"args": f"--api-key={KEY}"}), "must be a list"),
        (manifest(model={"env": {"VLLM_API_KEY": KEY}}), "must be a list"),
        (manifest(model={"env": [{"name": "VLLM_API_KEY", "value": [KEY]}]}), "must be text"),
        (
            manifest(model={"env": [{"name": "VLLM_API_KEY", "valueFrom": {"a": 1}}]}),
            "secretKeyRef",
        ),
        (
            custom_container(command=["sh", "-c", f"vllm serve --api-key {KEY}"]),
            API_KEYS_SECRET_ANNOTATION,
        ),
        (
            custom_container(env=[{"name": "VLLM_API_KEY", "value": KEY}]),
            API_KEYS_SECRET_ANNOTATION,
        ),
    ],
)
def test_an_error_quotes_no_key_and_leaves_no_service_open(body, message):
    with pytest.raises(BadField, match=message) as refusal:
        parse_inference_service(body)
    assert KEY not in str(refusal.value)
    assert may_change_api_keys(body, None, no_objects)


def test_a_refused_edit_that_keeps_the_keys_is_no_change_of_keys():
    typo = manifest(model={"args": [f"--api-key={KEY}"]}, minReplica=2)
    assert not may_change_api_keys(typo, INLINE_SOURCES, no_objects)
    assert may_change_api_keys(typo, SECRET_SOURCES, no_objects)
    assert not may_change_api_keys(manifest(minReplica=2), None, no_objects)


@given(
    st.sampled_from(["--api-key", "--api_key"]),
    st.sampled_from(["=", " ", "\n", "\t", "= ", "\0"]),
    st.lists(st.sampled_from(["--seed=1", "--api-key=other", "word", "--"]), max_size=3),
)
def test_no_spelling_of_the_flag_leaks_its_key(flag, separator, other_args):
    args = [*other_args[:1], *f"{flag}{separator}{KEY}".split("\0"), *other_args[1:]]
    try:
        outcome = repr(parse_inference_service(manifest(model={"args": args})))
    except BadField as refusal:
        outcome = str(refusal)
    assert KEY not in outcome


@pytest.mark.heavy
def test_check_names_the_sources_and_a_cluster_refuses_a_file(tmp_path):
    body = annotated({API_KEYS_FILE_ANNOTATION: "keys.txt"}, model={"args": [f"--api-key={KEY}"]})
    file = write(tmp_path / "demo.yaml", body)
    (row,) = json.loads(headrace("check", file, "--json").stdout)
    assert row["key_sources"] == ["the manifest", "the file keys.txt"]
    for command in ("render", "apply"):
        assert "is for `headrace up` alone" in headrace(command, file).stderr


@pytest.mark.parametrize(
    "body",
    [
        annotated({API_KEYS_SECRET_ANNOTATION: None}),
        annotated({"headrace.io/api-keys-secret": "keys"}),
        manifest(metadata={"labels": {API_KEYS_SECRET_ANNOTATION: "keys"}}),
        manifest(model={"args": [f"--api-keys={KEY}"]}),
    ],
)
def test_a_mistyped_key_annotation_or_flag_is_refused(tmp_path, body):
    with pytest.raises(BadInput, match="api-key"):
        read_service_specs([write(tmp_path / "demo.yaml", body)])
