"""Provides an API server in memory, since a real one cannot follow a virtual clock.

It validates nothing. What depends on a real server's rules is tested in tests/controlplane.
"""

import asyncio
import itertools
from base64 import b64encode
from collections import defaultdict
from copy import deepcopy

from headrace_core.kube.client import KubeClient, KubeError

LATENCY_S = 0.01


def _has_name(item, query):
    """Applies a field selector that asks for one name."""
    field, _, name = query.get("fieldSelector", "").partition("=")
    return field != "metadata.name" or item["metadata"]["name"] == name


class FakeApi(KubeClient):
    """Replaces the client's transport. Objects are stored by their paths."""

    def __init__(self):
        self.objects = {}
        self.requests = []  # the method and the path of each
        self.in_flight = self.max_in_flight = 0
        self.before_request = None  # a coroutine function, to make a request hang or fail
        self._versions = itertools.count(1)
        self._watches = defaultdict(list)  # by plural

    def put(self, path, item):
        """Creates or replaces an object, as somebody other than the autoscaler would."""
        *_, namespace, _, name = path.split("/")
        item, version = deepcopy(item), str(next(self._versions))
        previous = self.objects.get(path, {})
        generated = {"uid": version, "generation": 1, "creationTimestamp": "2025-01-01T00:00:00Z"}
        generated |= {key: previous["metadata"][key] for key in generated if previous}
        if previous and previous.get("spec") != item.get("spec"):
            generated["generation"] += 1
        identity = {"name": name, "namespace": namespace, "resourceVersion": version}
        item["metadata"] = item.get("metadata", {}) | generated | identity
        if "stringData" in item:
            texts = item.pop("stringData")
            item["data"] = {key: b64encode(text.encode()).decode() for key, text in texts.items()}
        if item.get("kind") == "Deployment":
            item["spec"].setdefault("replicas", previous["spec"]["replicas"] if previous else 1)
        self.objects[path] = item
        self._notify(path, "MODIFIED", item)
        return deepcopy(item)

    def remove(self, path):
        item = self.objects.pop(path)
        item["metadata"]["resourceVersion"] = str(next(self._versions))
        self._notify(path, "DELETED", item)

    async def watch(self, path, **query):
        events = asyncio.Queue()
        self._watches[path.rpartition("/")[2]].append(events)
        while True:
            event = await events.get()
            if _has_name(event["object"], query):
                yield event

    async def request(self, method, path, body=None, media="json", **query):
        self.requests.append((method, path))
        self.in_flight += 1
        self.max_in_flight = max(self.max_in_flight, self.in_flight)
        try:
            await asyncio.sleep(LATENCY_S)
            if self.before_request:
                await self.before_request(method, path)
            return self._answer(method, path, body, query)
        finally:
            self.in_flight -= 1

    def _answer(self, method, path, body, query):
        parent, _, last = path.rpartition("/")
        if method == "GET" and (
            "/namespaces/" not in path or last in ("configmaps", "deployments")
        ):
            items = [item for at, item in self.objects.items() if at.split("/")[-2] == last]
            items = [item for item in items if _has_name(item, query)]
            return {"items": deepcopy(items), "metadata": {"resourceVersion": "0"}}
        if method == "POST":
            return self.put(f"{path}/{body['metadata'].get('name', 'generated')}", body)
        if last == "status":
            return self.put(parent, self._existing(parent) | {"status": body[-1]["value"]})
        if last == "scale":
            item = self._existing(parent)
            return self.put(parent, item | {"spec": item["spec"] | body["spec"]})
        if method in ("PUT", "PATCH"):
            return self.put(path, body)
        item = self._existing(path)
        if method == "DELETE":
            self.remove(path)
        return item

    def _existing(self, path):
        if path not in self.objects:
            raise KubeError(404, f"{path} is not found")
        return deepcopy(self.objects[path])

    def _notify(self, path, event_type, item):
        for events in self._watches[path.split("/")[-2]]:
            events.put_nowait({"type": event_type, "object": deepcopy(item)})
