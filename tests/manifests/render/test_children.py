"""Tests the objects that a service owns, and their stored names and records."""

from hypothesis import given
from hypothesis import strategies as st

from manifests.names import predictor_name
from manifests.render.children import RevisionRecord, revision_name
from manifests.render.settings import Settings
from tests.manifests.builders import (
    TWO_GPUS,
    account,
    env_of,
    gang,
    render_objects,
    render_workloads,
    secret,
)
from tests.testbed.product import manifest


def test_the_revision_hash_is_a_stored_format():
    """If this changes, an upgrade replaces every model pod in every cluster."""
    objects = (
        manifest(model=TWO_GPUS | {"args": ["--seed=1"]}, nodeSelector={"a": "b"}),
        account(secrets=["s3"]),
        secret(),
    )
    for settings in (Settings(), Settings(vllmImage="other:2", nodeCache="/cache")):
        assert (
            render_objects(*objects, settings=settings)[0]["metadata"]["name"]
            == "demo-predictor-b1207bfe"
        )


def test_a_version_1_record_is_read():
    text = '{"manifest":{"kind":"InferenceService"},"template":{"spec":{}},"version":1}'
    record = RevisionRecord.from_object(
        {"metadata": {"annotations": {"headrace.dev/record": text}}}
    )
    assert (record.template, record.to_text()) == ({"spec": {}}, text)


@given(st.from_regex(r"[a-z][-a-z0-9]{40,120}", fullmatch=True))
def test_long_names_give_valid_and_distinct_children(stem):
    for child in (predictor_name, lambda name: revision_name(name, "0123abcd")):
        first, second = child(stem + "a"), child(stem + "b")
        assert first != second and len(first) <= 63


def test_each_gang_is_a_stateful_set_whose_ranks_know_each_other():
    (first, second), _ = render_workloads(gang(4, 2, 4, minReplicas=2))
    name, spec = first["metadata"]["name"], first["spec"]
    assert (first["kind"], spec["replicas"], spec["podManagementPolicy"]) == (
        "StatefulSet",
        2,
        "Parallel",
    )
    assert spec["selector"] != second["spec"]["selector"]
    pod = spec["template"]["spec"]
    assert env_of(pod)["HEADRACE_HOSTS"] == ",".join(
        f"{name}-{n}.{spec['serviceName']}" for n in (0, 1)
    )
    assert env_of(pod)["VLLM_HOST_IP"] == {"fieldRef": {"fieldPath": "status.podIP"}}
    flags = {"--gang", "--engine=vllm", "--tensor-parallel-size=4", "--pipeline-parallel-size=2"}
    assert flags <= set(pod["containers"][0]["args"])
    (long_named,), _ = render_workloads(gang(name="a" * 200))
    assert len(long_named["metadata"]["name"]) <= 52
