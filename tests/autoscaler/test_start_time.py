"""The start time that the policy is given is the replicas' own, whatever befalls their pods."""

from datetime import UTC, datetime

import pytest

from autoscaler import scaler
from autoscaler.fleets.interface import ServiceState
from autoscaler.fleets.kubernetes.replicas import gang_replica, pod_replica
from autoscaler.policy.decision import Decision
from autoscaler.policy.observation import Traffic
from manifests.render.gang import ORDINAL_LABEL
from manifests.spec import ServiceSpec
from serve.protocol import ReplicaStatus

GUESS_S, DAY_S = 60, 86_400
READY = ReplicaStatus(phase="ready", start_s=40)
READY_OF_THE_RELEASE = ReplicaStatus(phase="ready")
LOADING = ReplicaStatus(phase="loading")


def stamp(at_s):
    return datetime.fromtimestamp(at_s, UTC).isoformat()


def pod(started_s=None, ready=False, since_s=0, rank=0):
    """Returns a pod that was created at time zero. Without `started_s` it is still Pending."""
    metadata = {"name": "p", "creationTimestamp": stamp(0), "labels": {ORDINAL_LABEL: str(rank)}}
    status = {"conditions": [{"type": "PodScheduled", "status": "False", "message": "no node"}]}
    if started_s is not None:
        state = {"running": {"startedAt": stamp(started_s)}}
        condition = {"type": "Ready", "status": str(ready), "lastTransitionTime": stamp(since_s)}
        status = {
            "conditions": [condition],
            "containerStatuses": [{"name": "c", "restartCount": 0, "ready": ready, "state": state}],
        }
    return {"metadata": metadata, "spec": {"containers": []}, "status": status}


def gang(now_s, *ranks):
    stateful_set = {"metadata": {"creationTimestamp": stamp(0)}, "spec": {"replicas": 2}}
    members = [(item, pod_replica(item, status, now_s)) for item, status in ranks]
    return gang_replica("g", stateful_set, members, now_s)


@pytest.fixture
def start_s_given(monkeypatch):
    """Shows one scaler a replica, and returns the start time that it tells the policy."""
    observations = []

    def policy(observation, now_s):
        observations.append(observation)
        return Decision(1, "")

    monkeypatch.setattr(scaler, "Policy", lambda: policy)
    revision_scaler = scaler.RevisionScaler(GUESS_S)

    def show(replica):
        state = ServiceState(ServiceSpec("demo", "default", "demo", ""), (replica,), size=1)
        revision_scaler.decide(state, Traffic(), True, len(observations))
        return observations[-1].start_s

    return show


def test_a_readiness_blip_does_not_lengthen_it(start_s_given):
    assert start_s_given(pod_replica(pod(0, True, 40), READY, 50)) == 40
    assert start_s_given(pod_replica(pod(0, False, DAY_S), READY, DAY_S + 300)) == 40
    assert start_s_given(pod_replica(pod(0, False, DAY_S), None, DAY_S + 400)) == 40


@pytest.mark.parametrize(("status", "expected_s"), [(READY, 40), (READY_OF_THE_RELEASE, GUESS_S)])
def test_an_autoscaler_that_comes_after_a_blip_is_not_misled(start_s_given, status, expected_s):
    assert start_s_given(pod_replica(pod(0, True, 900), status, 1000)) == expected_s


@pytest.mark.parametrize("status", [READY, READY_OF_THE_RELEASE])
def test_a_wait_for_a_node_does_not_lengthen_it(start_s_given, status):
    assert start_s_given(pod_replica(pod(), None, 600)) == GUESS_S
    assert start_s_given(pod_replica(pod(600, since_s=600), LOADING, 640)) == GUESS_S
    assert start_s_given(pod_replica(pod(600, since_s=600), status, 641)) == GUESS_S
    assert start_s_given(pod_replica(pod(600, True, 642), status, 642)) == 40


def test_a_start_that_outlasts_the_estimate_lengthens_it(start_s_given):
    assert start_s_given(pod_replica(pod(600, since_s=600), LOADING, 800)) == 200


def test_a_gangs_start_begins_with_its_last_rank(start_s_given):
    leader, follower = (pod(0), LOADING), (pod(600, True, 610, rank=1), READY)
    assert start_s_given(gang(500, leader)) == GUESS_S
    assert start_s_given(gang(590, leader, (pod(rank=1), None))) == GUESS_S
    assert start_s_given(gang(690, leader, follower)) == 90
    leader = pod(0, True, 700), ReplicaStatus(phase="ready", start_s=100)
    assert start_s_given(gang(700, leader, follower)) == 100
    assert start_s_given(gang(DAY_S, leader, (pod(600, False, 900, rank=1), READY))) == 100
