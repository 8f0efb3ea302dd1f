"""Provides the informer: a local cache of one resource, kept current by list and watch."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus

from headrace_core.kube.client import KubeClient, KubeError, Resource
from headrace_core.kube.objects import Object

log = logging.getLogger(__name__)
_RETRY_S = 1
_ABSENT_RETRY_S = 10


class Informer:
    """Lists a resource, then watches it, and holds its objects in memory, as client-go's does.

    Objects are indexed by `key_of`, which usually names their owner, and `on_change` is called
    with the key of every object that is added, changed or removed. After an error it lists again.
    While the API server is down, the cache keeps what it had. `transform` cuts each object down to
    what is to be kept of it.
    """

    def __init__(
        self,
        api: KubeClient,
        resource: Resource,
        key_of: Callable[[Object], str],
        on_change: Callable[[str], None],
        namespace: str | None = None,
        *,
        transform: Callable[[Object], Object] = lambda item: item,
        **selectors: str,
    ) -> None:
        self.resource = resource
        self.has_synced = False  # true once the first list has come
        self._transform = transform
        self._forbidden_verb = ""
        self.groups: dict[str, dict[str, Object]] = {}  # by key, then by uid
        self._api, self._key_of, self._on_change = api, key_of, on_change
        self._path, self._selectors = resource.path(namespace), selectors
        self._keys: dict[str, str] = {}  # by uid

    @property
    def is_forbidden(self) -> bool:
        """Whether the API server has refused the last list or watch for lack of rights."""
        return bool(self._forbidden_verb)

    def items(self) -> list[Object]:
        return [item for group in self.groups.values() for item in group.values()]

    def of(self, key: str) -> list[Object]:
        """Returns the cached objects that have this key."""
        return list(self.groups.get(key, {}).values())

    def upsert(self, item: Object) -> None:
        """Caches an object, unless a version of it that is at least as new is cached.

        Call it with the result of a write too, so as never to act on the state before that write.
        """
        uid = item["metadata"]["uid"]
        if uid in self._keys:
            cached = self.groups[self._keys[uid]][uid]
            if _resource_version(cached) >= _resource_version(item):
                return
        item["metadata"].pop("managedFields", None)  # half of most objects, and never read here
        item = self._transform(item)
        self.remove(item)  # its key may have changed
        key = self._keys[uid] = self._key_of(item)
        self.groups.setdefault(key, {})[uid] = item
        self._on_change(key)

    def remove(self, item: Object) -> None:
        uid = item["metadata"]["uid"]
        if uid in self._keys:
            key = self._keys.pop(uid)
            del self.groups[key][uid]
            if not self.groups[key]:
                del self.groups[key]
            self._on_change(key)

    async def run(self) -> None:
        """Lists and watches until it is cancelled."""
        logged = False
        while True:
            try:
                version = await self._list()
                logged = logged and self.is_forbidden
                while True:
                    with self._checking_right("watch"):
                        version = await self._watch(version)
            except KubeError as error:
                # 410 Gone is routine: the version is too old to watch from, so list again.
                if error.status != HTTPStatus.GONE and not logged:
                    log.warning("cannot watch %s: %s", self.resource.plural, error)
                    logged = True
                await asyncio.sleep(_ABSENT_RETRY_S if self.is_forbidden else _RETRY_S)

    async def _list(self) -> str:
        """Replaces the cache with a new list, and returns the resourceVersion to watch from."""
        with self._checking_right("list"):
            listing = await self._api.request("GET", self._path, None, "json", **self._selectors)
        self._replace(listing["items"])
        return str(listing["metadata"]["resourceVersion"])

    @contextmanager
    def _checking_right(self, verb: str) -> Iterator[None]:
        try:
            yield
        except KubeError as error:
            if error.status == HTTPStatus.FORBIDDEN:
                self._forbidden_verb = verb
            raise
        if self._forbidden_verb == verb:
            self._forbidden_verb = ""

    def _replace(self, items: list[Object]) -> None:
        old_keys, self.groups, self._keys = list(self.groups), {}, {}
        for item in items:
            self.upsert(item)
        for key in old_keys:
            self._on_change(key)
        self.has_synced = True

    async def _watch(self, version: str) -> str:
        """Applies events until the server ends the watch, and returns where to resume it."""
        async for event in self._api.watch(self._path, resourceVersion=version, **self._selectors):
            item, self._forbidden_verb = event["object"], ""
            version = item["metadata"]["resourceVersion"]
            if event["type"] == "DELETED":
                self.remove(item)
            elif event["type"] != "BOOKMARK":
                self.upsert(item)
        return version


class OptionalInformer(Informer):
    """Watches a resource that the cluster may lack, gain or lose. An absent one is empty."""

    async def _list(self) -> str:
        while True:
            try:
                return await super()._list()
            except KubeError as error:
                # A new image may run under the role of a release that did not read this resource.
                never_allowed = error.status == HTTPStatus.FORBIDDEN and not self.groups
                if error.status != HTTPStatus.NOT_FOUND and not never_allowed:
                    raise
            self._replace([])
            await asyncio.sleep(_ABSENT_RETRY_S)


def _resource_version(item: Object) -> int:
    return int(item["metadata"]["resourceVersion"])
