"""A local copy of one kind of object, kept current by list and watch."""

import asyncio
import logging
from collections.abc import Callable

from headrace_core.kube.client import KubeClient, KubeError, Resource
from headrace_core.kube.objects import Object

log = logging.getLogger(__name__)
_RETRY_S = 1
_ABSENT_RETRY_S = 10


class Informer:
    """Objects are grouped by `owner`, and `touch` is told of each group that changes.

    While the API server is away, the copy stands.
    """

    def __init__(
        self,
        api: KubeClient,
        kind: Resource,
        owner: Callable[[Object], str],
        touch: Callable[[str], None],
        namespace: str | None = None,
        **selectors: str,
    ) -> None:
        self.kind = kind
        self.listed = False
        self.groups: dict[str, dict[str, Object]] = {}
        self._api, self._owner, self._touch, self._selectors = api, owner, touch, selectors
        self._path = kind.path(namespace)
        self._owners: dict[str, str] = {}  # by uid

    def of(self, owner: str) -> list[Object]:
        return list(self.groups.get(owner, {}).values())

    def remember(self, item: Object) -> None:
        """Also for the result of our own write, so that we never act on the state before it."""
        uid = item["metadata"]["uid"]
        known = self.groups.get(self._owners.get(uid, ""), {}).get(uid)
        if known and _version(known) >= _version(item):
            return
        item["metadata"].pop("managedFields", None)  # half of most objects, and never read here
        self.forget(item)
        owner = self._owners[uid] = self._owner(item)
        self.groups.setdefault(owner, {})[uid] = item
        self._touch(owner)

    def forget(self, item: Object) -> None:
        uid = item["metadata"]["uid"]
        if (owner := self._owners.pop(uid, None)) is not None:
            self._touch(owner)
            del self.groups[owner][uid]
            if not self.groups[owner]:
                del self.groups[owner]

    async def run(self) -> None:
        complained = False
        while True:
            try:
                version = await self._list()
                complained = False
                while True:
                    version = await self._watch(version)
            except KubeError as error:
                if error.status != 410 and not complained:  # 410 only asks for a new list
                    log.warning("cannot follow %s: %s", self.kind.plural, error)
                    complained = True
                await asyncio.sleep(_RETRY_S)

    async def _list(self) -> str:
        listing = await self._api.request("GET", self._path, None, "json", **self._selectors)
        for owner in self.groups:
            self._touch(owner)
        self.groups, self._owners = {}, {}
        for item in listing["items"]:
            self.remember(item)
        self.listed = True
        return str(listing["metadata"]["resourceVersion"])

    async def _watch(self, version: str) -> str:
        async for event in self._api.watch(self._path, resourceVersion=version, **self._selectors):
            item = event["object"]
            version = item["metadata"]["resourceVersion"]
            if event["type"] == "DELETED":
                self.forget(item)
            elif event["type"] != "BOOKMARK":
                self.remember(item)
        return version


class OptionalInformer(Informer):
    """Of a kind that the cluster may lack, gain or lose."""

    async def _list(self) -> str:
        while True:
            try:
                return await super()._list()
            except KubeError as error:
                # A new image may run under the role of a release that did not read this kind.
                if error.status != 404 and (error.status != 403 or self.groups):
                    raise
            for item in [item for group in self.groups.values() for item in group.values()]:
                self.forget(item)
            self.listed = True
            await asyncio.sleep(_ABSENT_RETRY_S)


def _version(item: Object) -> int:
    return int(item["metadata"]["resourceVersion"])
