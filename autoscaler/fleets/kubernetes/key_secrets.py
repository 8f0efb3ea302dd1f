"""Each service's API keys. Secrets are read by name again and again, since none may be watched."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from autoscaler.api_keys import Access, BadKeys, closed_by_rejected_edit, read_access
from autoscaler.fleets.kubernetes.cache import ServiceSnapshot
from autoscaler.jitter import pause_s
from headrace_core.kube.client import SECRETS, KubeClient, KubeError
from headrace_core.kube.objects import Object

_READ_EVERY_S = 2
_FIRST_READ_S = 1
# An API server that has just started may refuse everybody until it has read its own rules.
_REFUSALS_BELIEVED = 5
_Place = tuple[str, str]  # a Secret's namespace and name


@dataclass
class _Secret:
    found: Object | str = "has not been read yet"  # its content, or why it has none
    answered: asyncio.Event = field(default_factory=asyncio.Event)
    users: set[str] = field(default_factory=set)


class KeySecretPoller:
    """Services go by their owner keys. `touch` is told of each one whose Secret changes."""

    def __init__(self, api: KubeClient, touch: Callable[[str], None]) -> None:
        self._api, self._touch = api, touch
        self._secrets: dict[_Place, tuple[_Secret, asyncio.Task[None]]] = {}
        self._wanted: dict[str, set[_Place]] = {}
        self._known: dict[str, tuple[object, Access]] = {}  # with what each was worked out from
        self._begun = False

    async def follow(
        self, changed: Mapping[str, ServiceSnapshot | None]
    ) -> dict[str, Access] | None:
        """The access to these services; None in place of an entry says that one is gone.

        Returns None at first: a new autoscaler must not close what it has yet to read.
        """
        new = [secret for owner, entry in changed.items() for secret in self._want(owner, entry)]
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_READ_S):
                for secret in new:
                    await secret.answered.wait()
        self._begun = self._begun or all(s.answered.is_set() for s, _ in self._secrets.values())
        if not self._begun:
            return None
        known = {owner: self._access(owner, entry) for owner, entry in changed.items() if entry}
        self._known |= known
        return {owner: access for owner, (_, access) in known.items()}

    def _want(self, owner: str, entry: ServiceSnapshot | None) -> list[_Secret]:
        """Returns the Secrets that nobody wanted before."""
        before, wanted = self._wanted.pop(owner, set()), _places(entry) if entry else set()
        if entry:
            self._wanted[owner] = wanted
        else:
            self._known.pop(owner, None)
        for place in before - wanted:
            users = self._secrets[place][0].users
            users.remove(owner)
            if not users:
                self._secrets.pop(place)[1].cancel()
        new = {place: _Secret() for place in wanted if place not in self._secrets}
        for place, secret in new.items():
            self._secrets[place] = secret, asyncio.create_task(self._keep_reading(place, secret))
        for place in wanted:
            self._secrets[place][0].users.add(owner)
        return list(new.values())

    def _access(self, owner: str, entry: ServiceSnapshot) -> tuple[object, Access]:
        if entry.refusal and entry.asks_for_other_keys:
            return None, closed_by_rejected_edit(entry.refusal.message)
        sources = entry.service.key_sources if entry.service else None
        found = {place[1]: self._secrets[place][0].found for place in _places(entry)}
        if (known := self._known.get(owner)) and known[0] == (sources, found):
            return known

        def secret(name: str) -> Object:
            if isinstance(content := found[name], str):
                raise BadKeys(f"the Secret {name} {content}")
            return content

        return (sources, found), read_access(sources, secret)

    async def _keep_reading(self, place: _Place, secret: _Secret) -> None:
        refusals = 0
        while True:
            before = secret.found
            try:
                found = await self._api.get(SECRETS.path(*place))
                secret.found, refusals = found or f"does not exist in {place[0]}", 0
                secret.answered.set()
            except KubeError as error:  # in an outage the last keys stand
                refusals = refusals + 1 if error.status == 403 else 0
                if refusals >= _REFUSALS_BELIEVED:
                    secret.found = f"cannot be read: {error}"
                    secret.answered.set()
            if secret.found != before:
                for owner in secret.users:
                    self._touch(owner)
            await asyncio.sleep(pause_s("/".join(place), _READ_EVERY_S, time.monotonic()))


def _places(entry: ServiceSnapshot) -> set[_Place]:
    if not entry.service or not entry.service.key_sources:
        return set()
    return {(entry.service.namespace, name) for name, _ in entry.service.key_sources.secrets}
