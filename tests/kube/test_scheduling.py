import pytest

from headrace_core.kube.scheduling import REQUIRED, is_schedulable, node_allows, pod_requests
from tests.manifests.builders import node

TAINT = {"key": "team", "value": "search", "effect": "NoSchedule"}


def requiring(*terms):
    return {"affinity": {"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": list(terms)}}}}


def term(key, operator, *values, field="matchExpressions"):
    return {field: [{"key": key, "operator": operator, "values": list(values)}]}


@pytest.mark.parametrize(
    ("spec", "allowed"),
    [
        ({}, True),
        ({"nodeSelector": {"gpu": "h100"}}, True),
        ({"nodeSelector": {"gpu": "t4"}}, False),
        ({"nodeName": "other"}, False),
        (requiring(term("gpu", "In", "t4"), term("gpu", "In", "a100", "h100")), True),
        (requiring(term("gpu", "NotIn", "h100")), False),
        (requiring(term("zone", "NotIn", "a")), True),
        (requiring(term("zone", "Exists")), False),
        (requiring(term("zone", "DoesNotExist")), True),
        (requiring(term("memory", "Gt", "40")), True),
        (requiring(term("memory", "Lt", "80")), False),
        (requiring(term("gpu", "Gt", "1")), False),
        (requiring(term("metadata.name", "In", "node", field="matchFields")), True),
        (requiring({}), False),
    ],
)
def test_selectors_and_affinities(spec, allowed):
    assert node_allows(spec, node({"gpu": "h100", "memory": "80"})) == allowed


@pytest.mark.parametrize(
    ("toleration", "allowed"),
    [
        ({"key": "team", "value": "search"}, True),
        ({"key": "team", "value": "support"}, False),
        ({"key": "team", "operator": "Exists", "effect": "NoSchedule"}, True),
        ({"key": "team", "operator": "Exists", "effect": "NoExecute"}, False),
        ({"key": "other", "operator": "Exists"}, False),
        ({"operator": "Exists"}, True),
    ],
)
def test_tolerations(toleration, allowed):
    taints = [TAINT, {"key": "soft", "effect": "PreferNoSchedule"}]
    assert (
        node_allows({"tolerations": [toleration]}, node({}) | {"spec": {"taints": taints}})
        == allowed
    )


def test_a_cordon_makes_a_node_unschedulable_but_not_unfit():
    cordon = {"key": "node.kubernetes.io/unschedulable", "effect": "NoSchedule"}
    cordoned = node({}) | {"spec": {"taints": [cordon]}}
    assert (node_allows({}, cordoned), is_schedulable(cordoned)) == (True, False)
    assert is_schedulable(node({}))


def test_a_pod_requests_its_containers_and_sidecars_or_its_largest_init_container():
    def container(**requests):
        return {"resources": {"requests": requests, "limits": {"cpu": "9", "nvidia.com/gpu": 1}}}

    sidecar = container(cpu="500m", memory="1Ki") | {"restartPolicy": "Always"}
    spec = {
        "initContainers": [sidecar, container(cpu="4")],
        "containers": [container(cpu="1", memory="1Ki"), container(cpu="1", disk="1e300")],
    }
    assert pod_requests(spec) == {"cpu": 4.5, "memory": 2048, "nvidia.com/gpu": 3}
