"""Teams' limits and their bill, with a real kubelet."""

import pytest

from tests.testbed.teams import bill_outlives_gateways_and_leader

pytestmark = [pytest.mark.heavy, pytest.mark.slow]


def test_three_teams_get_a_right_bill_across_new_gateways_and_a_new_leader(cluster, namespace):
    bill_outlives_gateways_and_leader(cluster, namespace)
