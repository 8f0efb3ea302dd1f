"""Each service's API keys. Secrets are read by name again and again, since none may be watched."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from autoscaler.keys import Access, BadKeys, closed_by_refusal, read_access
from autoscaler.kube.api import SECRETS, Api, KubeError
from autoscaler.kube.view import Entry
from manifests.kube.names import Object

_READ_EVERY_S = 2
_FIRST_READ_S = 1
# An API server that has just started may refuse everybody until it has read its own rules.
_REFUSALS_BELIEVED = 5


@dataclass
class _Secret:
    found: Object | str = "has not been read yet"  # its content, or why it has none
    answered: asyncio.Event = field(default_factory=asyncio.Event)


class Keyring:
    def __init__(self, api: Api) -> None:
        self._api = api
        self._secrets: dict[tuple[str, str], tuple[_Secret, asyncio.Task[None]]] = {}
        self._known: dict[str, tuple[object, Access]] = {}  # with what each was worked out from
        self._begun = False

    async def follow(self, entries: Sequence[Entry]) -> dict[str, Access] | None:
        """By service. None at first: a new autoscaler must not close what it has yet to read."""
        wanted = {place for entry in entries for place in _places(entry)}
        for place in self._secrets.keys() - wanted:
            self._secrets.pop(place)[1].cancel()
        new = {place: _Secret() for place in wanted - self._secrets.keys()}
        for place, secret in new.items():
            self._secrets[place] = secret, asyncio.create_task(self._keep_reading(place, secret))
        with suppress(TimeoutError):
            async with asyncio.timeout(_FIRST_READ_S):
                for secret in new.values():
                    await secret.answered.wait()
        self._begun |= all(secret.answered.is_set() for secret, _ in self._secrets.values())
        if not self._begun:
            return None
        self._known = {entry.key: self._access(entry) for entry in entries}
        return {key: access for key, (_, access) in self._known.items()}

    def _access(self, entry: Entry) -> tuple[object, Access]:
        if entry.refusal and entry.asks_for_other_keys:
            return None, closed_by_refusal(entry.refusal.message)
        sources = entry.service.key_sources if entry.service else None
        found = {place[1]: self._secrets[place][0].found for place in _places(entry)}
        if (known := self._known.get(entry.key)) and known[0] == (sources, found):
            return known

        def secret(name: str) -> Object:
            if isinstance(content := found[name], str):
                raise BadKeys(f"the Secret {name} {content}")
            return content

        return (sources, found), read_access(sources, secret)

    async def _keep_reading(self, place: tuple[str, str], secret: _Secret) -> None:
        refusals = 0
        while True:
            try:
                found = await self._api.get(SECRETS.path(*place))
                secret.found, refusals = found or f"does not exist in {place[0]}", 0
                secret.answered.set()
            except KubeError as error:  # in an outage the last keys stand
                refusals = refusals + 1 if error.status == 403 else 0
                if refusals >= _REFUSALS_BELIEVED:
                    secret.found = f"cannot be read: {error}"
                    secret.answered.set()
            await asyncio.sleep(_READ_EVERY_S)


def _places(entry: Entry) -> list[tuple[str, str]]:
    if not entry.service or not entry.service.key_sources:
        return []
    return [(entry.service.namespace, name) for name, _ in entry.service.key_sources.secrets]
