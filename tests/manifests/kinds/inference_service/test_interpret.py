"""Tests what is ignored and what is refused in manifests that were written for KServe."""

import pytest

from headrace_core.errors import BadInput
from manifests.kinds.inference_service.interpret import parse_inference_service
from tests.manifests.builders import read_one
from tests.testbed.product import manifest


@pytest.mark.parametrize(
    ("fields", "warning"),
    [
        ({"metadata": {"annotations": {"sidecar.istio.io/inject": "true"}}}, "not copied"),
        ({"metadata": {"labels": {"kueue.x-k8s.io/queue-name": "a"}}}, "not copied"),
        ({"metadata": {"labels": {"networking.kserve.io/visibility": "cluster-local"}}}, "keys"),
        ({"annotations": {"serving.kserve.io/gke-accelerator": "a"}}, "in nodeSelector"),
        ({"annotations": {"serving.kserve.io/deploymentMode": "ModelMesh"}}, "ModelMesh"),
        ({"model": {"protocolVersion": "v2"}}, "protocolVersion is ignored"),
        ({"model": {"env": [{"name": "VLLM_ARGS", "value": "--a"}]}}, "as flags in args"),
        ({"model": {"resources": {"limits": {"amd.com/gpu": 1}}}}, "ROCm"),
    ],
)
def test_what_kserve_would_act_on_gets_a_warning(fields, warning):
    (message,) = read_one(manifest(**fields)).warnings
    assert warning in message


def test_an_export_from_kserve_reads_like_what_was_applied():
    annotations = {
        "kubectl.kubernetes.io/last-applied-configuration": "{}",
        "serving.kserve.io/deploymentMode": "Standard",
        "argocd.argoproj.io/tracking-id": "a",
        "internal.serving.kserve.io/localmodel-sourceuri": "a",
    }
    metadata = {"annotations": annotations, "finalizers": ["a"], "generation": 3, "uid": "a"}
    exported = manifest(model={"name": "", "resources": {}}, metadata=metadata)
    assert read_one(exported | {"status": {"url": "a"}}) == read_one(manifest())


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (manifest(sklearn={"storageUri": "s3://b/m"}), "sklearn: is not supported: .*on KServe"),
        (manifest(model={"modelFormat": {"name": "XGBoost"}}), "XGBoost is not supported"),
        ({"apiVersion": "serving.kubeflow.org/v1alpha2", "spec": {"default": 1}}, "apiVersion"),
    ],
)
def test_other_kinds_of_model_are_refused_with_the_cause(body, message):
    with pytest.raises(BadInput, match=message):
        read_one(body)


def test_kfservings_group_is_read_where_its_fields_are_the_same():
    old = manifest() | {"apiVersion": "serving.kubeflow.org/v1beta1"}
    assert parse_inference_service(old) == parse_inference_service(manifest())
