"""Tests the informer against a server whose lists and watch events come when the test says."""

import asyncio
import random
from contextlib import asynccontextmanager
from copy import deepcopy

import pytest

from headrace_core.kube.client import PODS, KubeClient, KubeError
from headrace_core.kube.informer import Informer

pytestmark = pytest.mark.looptime


class LaggingApi(KubeClient):
    """Holds objects by name. Its watch delivers nothing until `deliver` is called."""

    def __init__(self):
        self.objects, self.history = {}, []
        self.lists = self.watches = 0
        self.list_s = 0  # how long a list's answer is under way
        self._events, self._delivered = asyncio.Queue(), 0
        self._listed = asyncio.Event()

    def write(self, name, event_type="MODIFIED", **labels):
        version = str(len(self.history) + 1)
        uid = self.objects[name]["metadata"]["uid"] if name in self.objects else version
        item = {"metadata": {"name": name, "uid": uid, "resourceVersion": version}}
        item["metadata"]["labels"] = labels
        self.objects[name] = item
        self.history.append({"type": event_type, "object": item})
        return deepcopy(item)

    def delete(self, name):
        self.write(name, "DELETED")
        del self.objects[name]

    async def deliver(self, count=None):
        for event in self.history[self._delivered :][:count]:
            self._delivered += 1
            self._events.put_nowait(deepcopy(event))
        await asyncio.sleep(0.01)

    async def break_watch(self):
        """Ends the watch with an error, and returns when the next list has been asked for."""
        self._listed.clear()
        self._events.put_nowait(None)
        await self._listed.wait()
        await asyncio.sleep(0.01)

    async def request(self, method, path, body=None, media="json", **query):
        self.lists += 1
        self._listed.set()
        self._delivered = len(self.history)
        items = deepcopy(list(self.objects.values()))
        listing = {"items": items, "metadata": {"resourceVersion": str(len(self.history))}}
        await asyncio.sleep(self.list_s)
        return listing

    async def watch(self, path, **query):
        while event := await self._events.get():
            yield event
        raise KubeError(410, "too old")


def name_of(item):
    return item["metadata"]["name"]


@asynccontextmanager
async def running(api, **options):
    informer = Informer(api, PODS, name_of, lambda key: None, **options)
    async with asyncio.TaskGroup() as tasks:
        task = tasks.create_task(informer.run())
        await asyncio.sleep(0.01)
        yield informer
        task.cancel()


@pytest.mark.parametrize("learnt_from", ["the watch", "a list"])
async def test_a_write_s_late_response_does_not_bring_a_deleted_object_back(learnt_from):
    api = LaggingApi()
    async with running(api) as informer:
        response = api.write("a")
        api.delete("a")
        await (api.deliver() if learnt_from == "the watch" else api.break_watch())
        await asyncio.sleep(1)
        informer.upsert(response)
        assert informer.items() == []


async def test_a_late_event_does_not_bring_back_what_we_have_deleted():
    api = LaggingApi()
    async with running(api) as informer:
        informer.upsert(api.write("a"))
        api.write("a")
        api.delete("a")
        informer.remove(informer.of("a")[0])
        await api.deliver(2)
        assert informer.items() == []
        again = api.write("a")
        await api.deliver()
        assert informer.items() == [again]


async def test_a_deleted_object_that_a_finalizer_holds_is_seen_to_be_terminating():
    api = LaggingApi()
    async with running(api) as informer:
        informer.upsert(api.write("a"))
        informer.remove(informer.of("a")[0])
        api.write("a")
        api.objects["a"]["metadata"]["deletionTimestamp"] = "2025-01-01T00:00:00Z"
        await api.deliver()
        assert informer.items() == [api.objects["a"]]


async def test_a_slow_list_undoes_no_write_that_was_made_meanwhile():
    api = LaggingApi()
    deleted, _ = api.write("deleted"), api.write("changed")
    async with running(api) as informer:
        api.list_s = 5
        await api.break_watch()
        api.delete("deleted")
        informer.remove(deleted)
        for name in ("changed", "created"):
            informer.upsert(api.write(name))
        await asyncio.sleep(6)
        assert sorted(informer.items(), key=name_of) == list(api.objects.values())


async def test_a_cluster_that_is_restored_from_a_backup_is_believed():
    api = LaggingApi()
    old = api.write("a")
    async with running(api) as informer:
        informer.upsert(api.write("a"))
        informer.upsert(api.write("b"))
        api.objects, api.history = {"a": old}, api.history[:1]
        await api.break_watch()
        await asyncio.sleep(1)
        assert informer.items() == [old]


async def test_a_response_for_an_object_that_has_lost_its_label_is_not_cached():
    async with running(api := LaggingApi(), labelSelector="ours=yes") as informer:
        informer.upsert(api.write("a", ours="no"))
        informer.upsert(ours := api.write("b", ours="yes"))
        assert informer.items() == [ours]


@pytest.mark.parametrize("seed", range(10))
async def test_in_any_order_of_events_and_responses_what_has_gone_stays_gone(seed):
    api, rng = LaggingApi(), random.Random(seed)
    responses, seen, gone = [], set(), set()
    async with running(api) as informer:
        for _ in range(150):
            name, dice = rng.choice("abc"), rng.random()
            if dice < 0.3:
                responses.append(api.write(name))
            elif dice < 0.5 and name in api.objects:
                uid = api.objects[name]["metadata"]["uid"]
                api.delete(name)
                for item in informer.of(name):
                    if item["metadata"]["uid"] == uid and rng.random() < 0.5:  # it was we who did
                        informer.remove(item)
            elif dice < 0.7 and responses:
                informer.upsert(responses.pop(rng.randrange(len(responses))))
            elif dice < 0.95:
                await api.deliver(rng.randrange(4))
            else:
                await api.break_watch()
            cached = {item["metadata"]["uid"] for item in informer.items()}
            assert not cached & gone
            seen |= cached
            gone = seen - cached
        await api.deliver()
        for response in responses:
            informer.upsert(response)
        assert {name_of(item): item for item in informer.items()} == api.objects


@pytest.mark.parametrize("error", [None, KubeError(410, "too old"), ValueError("a long line")])
async def test_watches_that_end_at_once_are_not_repeated_without_a_pause(error):
    class Impatient(LaggingApi):
        async def watch(self, path, **query):
            self.watches += 1
            assert self.watches < 1000, "it spins"
            yield {"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "1"}}}
            if error:
                raise error

    async with running(api := Impatient()):
        await asyncio.sleep(60)
    assert 5 < api.watches <= 61
    assert api.lists <= 11


async def test_an_object_that_cannot_be_read_hides_no_other(caplog):
    def transform(item):
        return item | {"share": 1 / len(item["metadata"]["labels"])}

    api = LaggingApi()
    api.write("bad")
    api.write("listed", a="b")
    async with running(api, transform=transform) as informer:
        api.write("bad")
        api.write("watched", a="b")
        await api.deliver()
        assert (list(informer.groups), api.lists) == (["listed", "watched"], 1)
    assert "bad" in caplog.text and "ZeroDivisionError" in caplog.text
