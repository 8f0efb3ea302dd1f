"""Provides the informer: a local cache of one resource, kept current by list and watch."""

import asyncio
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus

from headrace_core.backoff import Backoff
from headrace_core.kube.client import KubeClient, KubeError, Resource
from headrace_core.kube.objects import Object

log = logging.getLogger(__name__)
_RETRY = Backoff(first_s=1, max_s=8)
_MIN_WATCH_S = 1  # between the starts of two watches; a proxy may end each at once
_ABSENT_RETRY_S = 10
_REFUSED_WITHIN_S = 5


class Informer:
    """Lists a resource, then watches it, and holds its objects in memory, as client-go's does.

    Objects are indexed by `key_of`, which usually names their owner, and `on_change` is called
    with the key of every object that is added, changed or removed. After an error it lists again.
    While the API server is down, the cache keeps what it had. `transform` cuts each object down to
    what is to be kept of it.

    Its owner's writes go in through `upsert` and `remove`. Their responses and the watch's events
    may come in any order, and neither brings back an object that has been deleted.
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
        self._version = 0  # the resourceVersion up to which the list and the watch have told all
        # The last known version of what the owner has deleted, by uid, until the watch says so too.
        self._tombstones: dict[str, int] = {}
        self._written: set[str] = set()  # the uids of responses since the list in progress began
        self._is_listing = False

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
        """Caches the response of a write, so that nothing acts on the state before that write.

        It is ignored if the watch has got as far, since the object may have been deleted since.
        """
        if _resource_version(item) <= self._version or not self._is_selected(item):
            return
        if self._is_listing:
            self._written.add(_uid(item))
        if trimmed := self._trim(item):
            self._store(trimmed)

    def remove(self, item: Object) -> None:
        """Forgets an object that the owner has just deleted."""
        uid = _uid(item)
        if uid in self._keys or _resource_version(item) > self._version:
            self._tombstones[uid] = _resource_version(item)
        self._drop(uid)

    async def run(self) -> None:
        """Lists and watches until it is cancelled."""
        clock = asyncio.get_running_loop()
        logged, failures = False, 0
        while True:
            listed_s = math.inf
            try:
                await self._list()
                logged, listed_s = logged and self.is_forbidden, clock.time()
                while True:
                    began_s = clock.time()
                    with self._checking_right("watch"):
                        await self._watch()
                    await asyncio.sleep(began_s + _MIN_WATCH_S - clock.time())
            except Exception as error:  # such as an answer that is not the API server's
                is_known = isinstance(error, KubeError)
                # 410 Gone is routine: the version is too old to watch from, so list again.
                if getattr(error, "status", None) != HTTPStatus.GONE and not logged:
                    plural = self.resource.plural
                    log.warning("cannot watch %s: %s", plural, error, exc_info=not is_known)
                    logged = True
                failures = 1 if clock.time() - listed_s > _RETRY.max_s else failures + 1
                retry_s = _ABSENT_RETRY_S if self.is_forbidden else _RETRY.delay_s(failures)
                await asyncio.sleep(retry_s)

    async def _list(self) -> None:
        """Replaces the cache with a new list."""
        self._is_listing = True
        try:
            with self._checking_right("list"):
                listing = await self._api.list_all(self._path, self._trim, **self._selectors)
            self._replace(listing.items, int(listing.resource_version))
        finally:
            self._is_listing = False
            self._written.clear()

    @contextmanager
    def _checking_right(self, verb: str) -> Iterator[None]:
        def allow() -> None:
            if self._forbidden_verb == verb:
                self._forbidden_verb = ""

        # A refusal comes at once, and a watch of what seldom changes is silent for minutes.
        not_refused = asyncio.get_running_loop().call_later(_REFUSED_WITHIN_S, allow)
        try:
            yield
        except KubeError as error:
            if error.status == HTTPStatus.FORBIDDEN:
                self._forbidden_verb = verb
            raise
        finally:
            not_refused.cancel()
        allow()

    def _replace(self, items: list[Object], version: int) -> None:
        """Caches a list of this resourceVersion, and keeps the writes that are newer than it."""
        # Only those made meanwhile count: a cluster that is restored goes back to lower versions.
        newer = [
            item
            for item in self.items()
            if _uid(item) in self._written and _resource_version(item) > version
        ]
        listed = set(map(_uid, items))
        self._tombstones = {
            uid: last for uid, last in self._tombstones.items() if uid in listed or last > version
        }
        old_keys, self.groups, self._keys, self._version = list(self.groups), {}, {}, version
        for item in (*items, *newer):
            self._store(item)
        for key in old_keys:
            self._on_change(key)
        self.has_synced = True

    async def _watch(self) -> None:
        """Applies events until the server ends the watch."""
        query = self._selectors | {"resourceVersion": str(self._version)}
        async for event in self._api.watch(self._path, **query):
            item, self._forbidden_verb = event["object"], ""
            self._version = _resource_version(item)
            if event["type"] == "DELETED":
                self._tombstones.pop(_uid(item), None)
                self._drop(_uid(item))
            elif event["type"] != "BOOKMARK" and (trimmed := self._trim(item)):
                self._store(trimmed)

    def _trim(self, item: Object) -> Object | None:
        """Returns what is to be kept of an object, or None if it cannot be read."""
        item["metadata"].pop("managedFields", None)  # half of most objects, and never read here
        try:
            return self._transform(item)
        except Exception:  # whatever one object holds, the others must go on
            log.exception("%s cannot be read", self.resource.path_of(item))
            return None

    def _store(self, item: Object) -> None:
        """Caches an object, unless it is deleted or a version at least as new is cached."""
        uid = _uid(item)
        # One that a finalizer holds is still there, and has its name.
        if uid in self._tombstones and "deletionTimestamp" not in item["metadata"]:
            return
        if uid in self._keys:
            cached = self.groups[self._keys[uid]][uid]
            if _resource_version(cached) >= _resource_version(item):
                return
        self._drop(uid)  # its key may have changed
        key = self._keys[uid] = self._key_of(item)
        self.groups.setdefault(key, {})[uid] = item
        self._on_change(key)

    def _drop(self, uid: str) -> None:
        if uid in self._keys:
            key = self._keys.pop(uid)
            del self.groups[key][uid]
            if not self.groups[key]:
                del self.groups[key]
            self._on_change(key)

    def _is_selected(self, item: Object) -> bool:
        """Returns whether an object has the label `KEY` or `KEY=VALUE` that the watch selects by.

        No event would ever remove one that lacks it.
        """
        key, _, value = self._selectors.get("labelSelector", "").partition("=")
        labels = item["metadata"].get("labels") or {}
        return not key or (key in labels and value in ("", labels[key]))


class OptionalInformer(Informer):
    """Watches a resource that the cluster may lack, gain or lose. An absent one is empty."""

    is_served = False  # whether its last list was answered

    async def _list(self) -> None:
        while True:
            try:
                await super()._list()
                self.is_served = True
                return
            except KubeError as error:
                # A new image may run under the role of a release that did not read this resource.
                never_allowed = error.status == HTTPStatus.FORBIDDEN and not self.groups
                if error.status != HTTPStatus.NOT_FOUND and not never_allowed:
                    raise
            self.is_served = False
            self._replace([], self._version)
            await asyncio.sleep(_ABSENT_RETRY_S)


def _uid(item: Object) -> str:
    return str(item["metadata"]["uid"])


def _resource_version(item: Object) -> int:
    return int(item["metadata"]["resourceVersion"])
