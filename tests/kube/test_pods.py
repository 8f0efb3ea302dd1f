"""Covers pod states that the test cluster cannot be made to show."""

from headrace_core.kube.pods import pod_problem


def test_a_container_that_the_kubelet_lost_has_no_times():
    terminated = {
        "exitCode": 137,
        "reason": "ContainerStatusUnknown",
        "startedAt": None,
        "finishedAt": None,
    }
    state = {"terminated": terminated}
    container = {"name": "c", "ready": False, "restartCount": 0, "state": state}
    assert "exited with 137" in pod_problem({"status": {"containerStatuses": [container]}}).message
