"""Fixtures for the tests on a real control plane, whose pods run as local processes."""

import pytest

from tests.testbed import controlplane


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """A control plane with Headrace installed. Each file has its own, so files run side by side."""
    with controlplane.running(tmp_path_factory.mktemp("controlplane")) as cluster:
        cluster.install()
        yield cluster


@pytest.fixture
def namespace(cluster, request):
    with cluster.namespace_for(request.node.name) as name:
        yield name
