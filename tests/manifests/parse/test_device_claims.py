"""GPUs that are asked for by `resourceClaims`."""

from manifests.render.settings import Settings
from tests.manifests.builders import render_workloads
from tests.testbed.product import manifest

CLAIMING = manifest(
    model={"resources": {"claims": [{"name": "devices"}]}},
    resourceClaims=[{"name": "devices", "resourceClaimTemplateName": "pair"}],
)


def claim_template(device_class):
    request = {"name": "a", "exactly": {"deviceClassName": device_class, "count": 2}}
    spec = {"spec": {"devices": {"requests": [request]}}}
    return {"kind": "ResourceClaimTemplate", "metadata": {"name": "pair"}, "spec": spec}


def image_and_gpus(*others):
    (deployment,), warnings = render_workloads(CLAIMING, *others)
    (container,) = deployment["spec"]["template"]["spec"]["containers"]
    (gpus,) = (arg for arg in container["args"] if arg.startswith("--gpus="))
    return container["image"], gpus, "taken for one GPU" in str(warnings)


def test_a_claim_for_gpus_gets_vllm_and_their_count():
    vllm, cpu = Settings().vllm_image, Settings().cpu_image
    assert image_and_gpus(claim_template("gpu.nvidia.com")) == (vllm, "--gpus=2", False)
    assert image_and_gpus(claim_template("rdma.example.com")) == (cpu, "--gpus=0", False)
    assert image_and_gpus() == (vllm, "--gpus=1", True)
