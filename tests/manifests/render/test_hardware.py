"""Tests how a pod gets the cluster's fabric."""

from manifests.render.hardware import NO_FABRIC_WARNING
from tests.manifests.builders import BEST, COREWEAVE, env_of, node, pod_of, render_workloads
from tests.testbed.jobs import gpus
from tests.testbed.product import manifest


def with_best_network(count=8, **model):
    return manifest(model={"resources": gpus(count)} | model, metadata={"annotations": BEST})


def test_the_coreweave_fabric_is_added_and_the_manifest_wins_over_it():
    pod = pod_of(with_best_network(), node({}), node(COREWEAVE))
    (main,) = pod["containers"]
    assert main["resources"]["limits"]["rdma/ib"] == main["resources"]["requests"]["rdma/ib"] == "1"
    assert main["securityContext"]["capabilities"] == {"drop": ["ALL"], "add": ["IPC_LOCK"]}
    assert (env_of(pod)["NCCL_IB_HCA"], env_of(pod)["NCCL_SOCKET_IFNAME"]) == ("ibp", "eth0")

    resources = {"limits": {"nvidia.com/gpu": 8, "rdma/ib": 2}}
    customised = with_best_network(
        resources=resources, env=[{"name": "NCCL_IB_HCA", "value": "mine"}]
    )
    pod = pod_of(customised, node(COREWEAVE))
    assert env_of(pod)["NCCL_IB_HCA"] == "mine"
    assert pod["containers"][0]["resources"] == {"limits": {"nvidia.com/gpu": "8", "rdma/ib": "2"}}


def test_nebius_gets_its_variables_and_efa_is_shared_by_gpus():
    assert (
        env_of(pod_of(with_best_network(), node({"nebius.com/gpu": "true"})))["NCCL_IB_HCA"]
        == "mlx5"
    )
    aws = node({"topology.k8s.aws/zone-id": "a"}, **{"vpc.amazonaws.com/efa": "32"})
    for count, adapters in [(8, "32"), (2, "8")]:
        pod = pod_of(with_best_network(count), aws)
        assert pod["containers"][0]["resources"]["limits"]["vpc.amazonaws.com/efa"] == adapters
        assert env_of(pod)["FI_PROVIDER"] == "efa"


def test_without_a_fabric_on_matching_nodes_it_warns_and_adds_nothing():
    elsewhere = with_best_network()
    elsewhere["spec"]["predictor"]["nodeSelector"] = {"pool": "plain"}
    no_gpus = node(COREWEAVE, **{"nvidia.com/gpu": "0"})
    for bodies in [(elsewhere, node(COREWEAVE)), (with_best_network(), no_gpus)]:
        workloads, warnings = render_workloads(*bodies)
        assert warnings == [f"demo: {NO_FABRIC_WARNING}"]
        assert "IPC_LOCK" not in str(workloads)
    assert "IPC_LOCK" not in str(
        render_workloads(manifest(model={"resources": gpus(8)}), node(COREWEAVE))
    )
