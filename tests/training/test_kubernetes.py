"""Tests when a suspended gang resumes, and the stored record."""

from functools import partial

import pytest

from headrace.training.kubernetes.capacity import should_start
from headrace.training.record import JobRecord
from headrace_core.errors import HeadraceError
from tests.manifests.builders import node
from tests.testbed.jobs import gpus


def spec(count, on=None):
    return {"containers": [{"resources": gpus(count)}]} | ({"nodeName": on} if on else {})


def pod(count, on=None):
    return {"spec": spec(count, on)}


@pytest.mark.parametrize("for_nodes", [False, True])
def test_a_gang_starts_only_if_all_of_it_fits(for_nodes):
    starts = partial(should_start, [spec(6), spec(6)], for_nodes=for_nodes)
    nodes = [node({}, "a"), node({}, "b")]
    assert starts(nodes, [pod(2, "a")])
    assert not starts(nodes, [pod(3, "a")])
    assert not starts(nodes, [pod(4)])  # a service's pod is waiting for them
    assert starts(nodes, [pod(16)])  # this one will wait whatever we do
    # Only waiting pods can bring a node. With one node, a rank would hold its GPUs meanwhile.
    assert starts([], [])
    assert starts(nodes[:1], []) == for_nodes


def test_a_record_of_version_1_opens_and_a_later_one_is_refused():
    text = (
        '{"version": 1, "kind": "MPIJob", "roles": [["launcher", "lead", "Never"]], "policy": '
        '{"max_retries": 3, "deadline_s": null, "keep_s": 5, "clean": "All", "node_wait_s": 300}, '
        '"state": {"phase": "Failed", "message": "m", "attempt": 2, "retries": 1, "held": false, '
        '"began_s": 1.0, "resume_s": 0, "ended_s": 2.0, "exit_code": 3, "failed_rank": "launcher", '
        '"last_lines": ["x"]}}'
    )
    assert JobRecord.from_object({"data": {"record.json": text}}).data() == {
        "record.json": text.replace('"resume_s": 0', '"resume_s": 0.0')
    }
    later = {"metadata": {"name": "n"}, "data": {"record.json": text.replace(": 1,", ": 2,", 1)}}
    with pytest.raises(HeadraceError, match="later release"):
        JobRecord.from_object(later)
