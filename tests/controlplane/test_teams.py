"""Teams' limits and their bill, with two gateways and two autoscalers."""

import pytest

from tests.testbed.product import write
from tests.testbed.services import synthetic
from tests.testbed.teams import bill_outlives_gateways_and_leader

pytestmark = pytest.mark.heavy


def test_three_teams_get_a_right_bill_across_new_gateways_and_a_new_leader(cluster, namespace):
    bill_outlives_gateways_and_leader(cluster, namespace)


def test_apply_warns_of_a_name_that_a_running_service_has(cluster, namespace, tmp_path):
    cluster.apply(
        namespace, synthetic("older", model={"args": ["--model-name=chat"]}, minReplicas=0)
    )
    newer = synthetic("newer", model={"args": ["--model-name=chat"]}, minReplicas=0)
    newer["metadata"]["namespace"] = namespace
    warning = cluster.headrace("apply", write(tmp_path / "newer.yaml", newer)).stderr
    assert f"the model name chat is ambiguous: {namespace}/older has it too" in warning
