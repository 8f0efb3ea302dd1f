"""Tests what `uninstall` waits for, on an API server that has no garbage collector."""

import pytest

from headrace.cli.cluster import InstalledState
from headrace.cli.uninstall import _delete_installation
from headrace_core.errors import HeadraceError
from headrace_core.kube.client import DEPLOYMENTS
from manifests.names import KSERVE_GROUP, OWNER_LABELS
from tests.autoscaler.fleets.kubernetes.fake_api import FakeApi
from tests.autoscaler.fleets.kubernetes.test_fleet import SERVICES
from tests.testbed.product import manifest


class SelectingApi(FakeApi):
    """Adds one kind's discovery, an empty list of pods, and selectors for a label's presence."""

    async def request(self, method, path, body=None, media="json", **query):
        if path == SERVICES.root:
            kind = {"name": SERVICES.plural, "kind": "InferenceService", "namespaced": True}
            return {"resources": [kind]}
        if path.endswith("/pods"):
            return {"items": [], "metadata": {"resourceVersion": "0"}}
        answer = await super().request(method, path, body, media, **query)
        if label := query.get("labelSelector"):
            answer["items"] = [i for i in answer["items"] if label in i["metadata"]["labels"]]
        return answer


@pytest.mark.looptime
@pytest.mark.parametrize("label", OWNER_LABELS)
async def test_the_crd_stays_while_a_service_has_a_child(label):
    api = SelectingApi()
    api.put(SERVICES.path("n", "a"), manifest("a"))
    api.put(DEPLOYMENTS.path("n", "child"), {"metadata": {"labels": {label: "a"}}})
    with pytest.raises(HeadraceError, match="not finished"):
        await _delete_installation(api, InstalledState(KSERVE_GROUP), timeout_s=0)
    deleted = [path for method, path in api.requests if method == "DELETE"]
    assert deleted == [SERVICES.path("n", "a")]
