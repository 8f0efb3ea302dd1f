"""Tests what a new leader writes to an object that the leader before it made."""

from copy import deepcopy
from types import SimpleNamespace

import pytest

from autoscaler.fleets.kubernetes.cache import ClusterCache
from autoscaler.fleets.kubernetes.writer import Writer
from manifests.names import KSERVE_GROUP, selector

OWNER = {"metadata": {"name": "a", "uid": "owner"}}


class OneObjectApi:
    """Holds one object, to which it adds defaults."""

    def __init__(self):
        self.live, self.applies = None, 0

    async def get(self, path):
        return deepcopy(self.live)

    async def apply(self, path, body):
        self.live, self.applies = deepcopy(body), self.applies + 1
        self.live["metadata"] |= {"uid": "child", "resourceVersion": self.applies}
        self.live["spec"]["ports"][0]["protocol"] = "TCP"
        return deepcopy(self.live)

    async def ensure_as_new_leader(self, **spec):
        metadata = {"name": "a", "namespace": "n", "labels": selector("a")}
        metadata["ownerReferences"] = [{"uid": "owner"}]
        child = {"kind": "Service", "metadata": metadata, "spec": {"ports": [{"port": 80}]} | spec}
        writer = Writer(self, ClusterCache(self, KSERVE_GROUP), SimpleNamespace(is_leader=True))
        await writer.ensure(child, OWNER)


@pytest.mark.parametrize(
    ("wanted", "removed", "applies"),
    [({"type": "A"}, "", 1), ({"type": "B"}, "", 2), ({}, "", 2), ({"type": "A"}, "type", 2)],
    ids=["the same", "another value", "a field no longer wanted", "a field removed by hand"],
)
async def test_a_new_leader_applies_only_what_differs(wanted, removed, applies):
    api = OneObjectApi()
    await api.ensure_as_new_leader(type="A")
    api.live["spec"].pop(removed, None)
    await api.ensure_as_new_leader(**wanted)
    assert api.applies == applies
