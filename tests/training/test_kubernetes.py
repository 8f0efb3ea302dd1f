"""Tests when a suspended gang resumes, the stored record, and how often the API is called."""

import asyncio
from datetime import UTC, datetime
from functools import partial

import pytest

from headrace.training.job import RunTarget
from headrace.training.kubernetes.capacity import CapacityCache, should_start
from headrace.training.kubernetes.manage import set_suspended, statuses_in
from headrace.training.read import parse_job
from headrace.training.record import JOB_LABEL, RECORD_LABEL, JobRecord, record_name
from headrace.training.render import render_job
from headrace_core.errors import HeadraceError
from headrace_core.kube.client import PODS, KubeClient
from tests.manifests.builders import node
from tests.testbed.jobs import gpus, pytorch_job, role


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


class Cluster(KubeClient):
    """Answers from a list of objects, 10 ms later, and counts the requests."""

    def __init__(self, **objects):
        self.objects, self.requests, self.latency_s = objects, [], 0.01

    async def request(self, method, path, body=None, media="json", **query):
        self.requests.append((path, query))
        await asyncio.sleep(self.latency_s)
        plural, _, name = path.removeprefix(f"{PODS.root}/").split("team/")[-1].partition("/")
        items = self.objects.get(plural, [])
        if not name:
            return {"metadata": {}, "items": items}
        (item,) = (item for item in items if item["metadata"]["name"] == name)
        item.update(body or {})
        return dict(item)


def record(name, data):
    labels = {JOB_LABEL: name, RECORD_LABEL: "true"}
    metadata = {"name": record_name(name), "namespace": "team", "labels": labels}
    return {"metadata": metadata, "data": data}


def job_whose_master_has_ended():
    body = pytorch_job(role(["true"]), role(["true"]))
    objects, _ = render_job(parse_job(body, RunTarget("team")), [])
    jobs = [item for item in objects if item["kind"] == "Job"]
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    for job in jobs:
        job["metadata"]["creationTimestamp"] = now
    jobs[0]["status"] = {"succeeded": 1}
    jobs[1]["status"] = {"failed": 1}  # so that no event is asked for
    return Cluster(configmaps=[record("train", objects[-1]["data"])], jobs=jobs)


@pytest.mark.looptime
async def test_suspend_pauses_between_its_attempts_while_the_peers_have_yet_to_end():
    api = job_whose_master_has_ended()
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(10):
            await set_suspended(api, "team", "train", True)
    assert 10 < len(api.requests) < 100


async def test_a_record_that_cannot_be_read_hides_no_other_job(caplog):
    api = job_whose_master_has_ended()
    api.objects["configmaps"].insert(0, record("bad", {}))
    assert [status.name for status in await statuses_in(api, "team")] == ["train"]
    assert "bad-record cannot be read" in caplog.text


@pytest.mark.looptime
async def test_the_capacity_is_listed_in_pages_and_only_pods_with_devices_are_kept():
    named = {"metadata": {"name": "p", "namespace": "team"}}
    pods = [named | pod(count, "a") for count in (2, 0, "unreadable")]
    api = Cluster(nodes=[node({}, "a")], pods=pods)
    assert await CapacityCache(api).read() == ([node({}, "a")], [pod(2, "a")])
    for _, query in api.requests:
        assert "limit" in query and "resourceVersion" not in query


@pytest.mark.looptime
async def test_a_slow_listing_is_used_for_longer_but_not_for_a_job_that_has_just_stopped():
    api = Cluster()
    api.latency_s, capacity = 3, CapacityCache(api)
    for _ in range(10):
        await capacity.read(waited_s=100)
        await asyncio.sleep(2)
    assert len(api.requests) == 2
    await capacity.read(waited_s=0)
    assert len(api.requests) == 4
