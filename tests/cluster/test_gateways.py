"""The gateways' count on a real kubelet, which sets their memory limit and stops their pods."""

import pytest

from tests.testbed.gateway_scaling import (
    MEMORY_LIMIT_BYTES,
    assert_gateways_follow_their_memory,
    scaling_by_memory,
)

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def test_gateways_grow_under_load_and_shrink_without_cutting_a_stream(cluster, namespace):
    path = "/spec/template/spec/containers/0/resources/limits/memory"
    limit = {"op": "replace", "path": path, "value": str(MEMORY_LIMIT_BYTES)}
    with scaling_by_memory(cluster, limit):
        assert_gateways_follow_their_memory(cluster, namespace)
