"""Tests the ways by which a key or a name reaches the model's server: variables and files."""

import pytest

from headrace_core.errors import BadInput
from serve.protocol import token_digest
from tests.manifests.builders import pod_of, read_one
from tests.testbed.product import manifest

KEY = "sk-hush"


def config_map(**entries):
    return {"kind": "ConfigMap", "metadata": {"name": "c"}, "data": entries}


def secret(**entries):
    return {"kind": "Secret", "metadata": {"name": "s"}, "stringData": entries}


def from_config_map(name, key):
    return {"name": name, "valueFrom": {"configMapKeyRef": {"name": "c", "key": key}}}


def with_mount(**container):
    """Returns a service whose own image has the ConfigMap `c` at /cfg."""
    container |= {"image": "vllm/vllm-openai", "volumeMounts": [{"name": "v", "mountPath": "/cfg"}]}
    predictor = {"containers": [container], "volumes": [{"name": "v", "configMap": {"name": "c"}}]}
    return manifest() | {"spec": {"predictor": predictor}}


FROM_SECRET, FROM_CONFIG_MAP = {"secretRef": {"name": "s"}}, {"configMapRef": {"name": "c"}}


@pytest.mark.parametrize(
    ("model", "source"),
    [
        ({"envFrom": [FROM_SECRET]}, secret(VLLM_API_KEY=KEY)),
        ({"envFrom": [FROM_SECRET | {"prefix": "VLLM_"}]}, secret(API_KEY=KEY)),
        ({"envFrom": [FROM_SECRET], "args": ["--api-key=$(K)"]}, secret(K=KEY)),
        ({"envFrom": [FROM_CONFIG_MAP]}, config_map(VLLM_API_KEY=f"{KEY}\n")),
        ({"env": [from_config_map("VLLM_API_KEY", "k")]}, config_map(k=KEY)),
        ({"env": [from_config_map("K", "k")], "args": ["--api-k", "$(K)"]}, config_map(k=KEY)),
    ],
)
def test_a_key_that_comes_by_reference_protects_the_service_and_reaches_no_pod(model, source):
    sources = read_one(manifest(model=model), source).key_sources
    assert sources.digests == (token_digest(KEY),) or sources.secrets[0][0] == "s"
    assert KEY not in repr(pod_of(manifest(model=model), source))


def test_a_key_that_is_empty_or_cannot_be_known_is_refused():
    with pytest.raises(BadInput, match="is empty"):
        read_one(manifest(model={"envFrom": [FROM_CONFIG_MAP]}), config_map(VLLM_API_KEY=""))
    with pytest.raises(BadInput, match="ConfigMap c of default is not among the manifests"):
        read_one(manifest(model={"env": [from_config_map("VLLM_API_KEY", "k")]}))


def test_an_env_from_that_cannot_be_read_is_warned_of():
    service = read_one(manifest(model={"envFrom": [FROM_SECRET]}), local=True)
    assert "whether envFrom sets an API key" in service.warnings[0]
    assert service.warnings[0].endswith("here the service is open")


@pytest.mark.parametrize(
    "variables", [{"env": [from_config_map("NAME", "NAME")]}, {"envFrom": [FROM_CONFIG_MAP]}]
)
def test_a_name_comes_from_its_config_map_and_is_never_taken_as_written(variables):
    named = manifest(model={"args": ["--served-model-name=$(NAME)"], **variables})
    assert read_one(named, config_map(NAME="support-bot")).served_name == "support-bot"
    weights = manifest(uri="", model={"args": ["--model=$(NAME)"], **variables})
    assert read_one(weights, config_map(NAME="owner/model")).storage_uri == "hf://owner/model"
    for body in (named, weights):
        with pytest.raises(BadInput, match=r"\$\(NAME\) cannot be resolved"):
            read_one(body)


@pytest.mark.parametrize(
    ("command", "files"),
    [
        (["sh", "/cfg/start.sh"], {"start.sh": f"vllm serve m --api-key {KEY}"}),
        (["/cfg/start"], {"start": f"export VLLM_API_KEY={KEY}\nvllm serve m"}),
        (["sh", "-c", ". /cfg/.env; vllm serve m"], {".env": f"VLLM_API_KEY={KEY}"}),
        (["/cfg/start"], {"start": "source /cfg/env && vllm", "env": f"VLLM_API_KEY={KEY}"}),
        (["vllm", "serve", "--config=/cfg/c.yaml"], {"c.yaml": f"api_key: {KEY}"}),
        (["/cfg/start"], {"start": "vllm serve --config /cfg/c", "c": f"api-key: {KEY}"}),
    ],
)
def test_a_key_in_a_file_that_the_command_names_is_refused(command, files):
    with pytest.raises(BadInput, match="which the gateway would not check") as refusal:
        read_one(with_mount(command=command), config_map(**files), local=True)
    assert KEY not in str(refusal.value)


def test_a_script_without_a_key_is_accepted_and_one_that_cannot_be_read_is_warned_of():
    def key_warnings(*others):
        service = read_one(
            with_mount(command=["/cfg/start"], args=["--model=o/m"]), *others, local=True
        )
        return [warning for warning in service.warnings if "API key" in warning]

    assert key_warnings(config_map(start="exec /cfg/start")) == []
    (warning,) = key_warnings()
    assert "/cfg/start" in warning and warning.endswith("here the service is open")


def test_a_manifest_s_warnings_and_errors_are_bounded():
    many = [f"--flag-{number}=$(UNSET_{number})" for number in range(500)]
    warnings = read_one(manifest(model={"args": many})).warnings
    assert len(warnings) == 51
    assert warnings[-1] == "450 more warnings are not shown"
    with pytest.raises(BadInput) as refusal:
        read_one(manifest(model={f"{'x' * 500}{number}": 1 for number in range(500)}))
    assert len(str(refusal.value)) < 2000
