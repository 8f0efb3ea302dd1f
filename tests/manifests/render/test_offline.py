"""Tests `headrace render`. What a cluster makes of the objects is tested in tests/cluster."""

import yaml

from tests.testbed.product import headrace, manifest, write


def test_render_prints_the_objects(tmp_path):
    printed = headrace("render", write(tmp_path / "m.yaml", manifest(minReplicas=2))).stdout
    objects = list(yaml.safe_load_all(printed))
    kinds = ["Deployment", "Service", "PodDisruptionBudget", "NetworkPolicy"]
    assert [item["kind"] for item in objects] == kinds
    assert objects[0]["spec"]["replicas"] == 2
