"""Polls the Secrets that hold services' API keys.

They are read by name, again and again, because the autoscaler may not list or watch Secrets.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import NamedTuple

from autoscaler.api_keys import Access, BadKeys, closed_by_rejected_edit, read_access
from autoscaler.fleets.kubernetes.cache import ServiceSnapshot
from autoscaler.jitter import delay_until_next_s
from headrace_core.kube.client import SECRETS, KubeClient, KubeError
from headrace_core.kube.objects import Object

_POLL_EVERY_S = 2
_FIRST_READ_WAIT_S = 1  # after this, a Secret that has not been read closes its services
# An API server that has just started may answer 403 to everybody until it has loaded its RBAC.
_MAX_REFUSALS = 5


class _SecretName(NamedTuple):
    namespace: str
    name: str


@dataclass
class _PolledSecret:
    wait_until_s: float  # for its first read
    content: Object | None = None
    error: str = "has not been read yet"  # why it has no content
    has_synced: bool = False
    services: set[str] = field(default_factory=set)  # those that take keys from it


class KeySecretPoller:
    """Polls each Secret that a service names. Services go by their owner keys.

    When a Secret changes, `on_change` is called for each service that uses it.
    """

    def __init__(self, api: KubeClient, on_change: Callable[[str], None]) -> None:
        self._api, self._on_change = api, on_change
        self._secrets: dict[_SecretName, _PolledSecret] = {}
        self._tasks: dict[_SecretName, asyncio.Task[None]] = {}
        self._names: dict[str, set[_SecretName]] = {}  # by service
        # By service, with the inputs of each, since parsing and hashing 1,000 keys takes time.
        self._parsed: dict[str, tuple[object, Access]] = {}

    @property
    def has_synced(self) -> bool:
        """Whether the API server has answered for every Secret."""
        return all(secret.has_synced for secret in self._secrets.values())

    def track(self, key: str, snapshot: ServiceSnapshot) -> None:
        """Polls exactly the Secrets that this service names from now on."""
        names = _secret_names(snapshot)
        self._release(key, self._names.get(key, set()) - names)
        self._names[key] = names
        for name in names:
            if name not in self._secrets:
                wait_until_s = asyncio.get_running_loop().time() + _FIRST_READ_WAIT_S
                self._secrets[name] = _PolledSecret(wait_until_s)
                self._tasks[name] = asyncio.create_task(self._poll(name, self._secrets[name]))
            self._secrets[name].services.add(key)

    def untrack(self, key: str) -> None:
        self._release(key, self._names.pop(key))
        self._parsed.pop(key, None)

    def is_loading(self, key: str) -> bool:
        """Returns whether the service has just named a Secret whose first read is worth a wait."""
        now_s = asyncio.get_running_loop().time()
        secrets = (self._secrets[name] for name in self._names[key])
        return any(not secret.has_synced and now_s < secret.wait_until_s for secret in secrets)

    def access(self, key: str, snapshot: ServiceSnapshot) -> Access:
        """Returns the keys that a tracked service accepts."""
        if snapshot.rejection and snapshot.rejected_edit_changes_keys:
            return closed_by_rejected_edit(snapshot.rejection.message)
        sources = snapshot.service.key_sources if snapshot.service else None
        secrets = {name.name: self._secrets[name] for name in self._names[key]}

        def get_secret(name: str) -> Object:
            secret = secrets[name]
            if secret.content is None:
                raise BadKeys(f"the Secret {name} {secret.error}")
            return secret.content

        inputs = sources, {name: (s.content, s.error) for name, s in secrets.items()}
        if key not in self._parsed or self._parsed[key][0] != inputs:
            self._parsed[key] = inputs, read_access(sources, get_secret)
        return self._parsed[key][1]

    def _release(self, key: str, names: set[_SecretName]) -> None:
        for name in names:
            self._secrets[name].services.remove(key)
            if not self._secrets[name].services:
                del self._secrets[name]
                self._tasks.pop(name).cancel()

    async def _poll(self, name: _SecretName, secret: _PolledSecret) -> None:
        clock = asyncio.get_running_loop()
        refusals = 0
        while True:
            try:
                content = await self._api.get(SECRETS.path(name.namespace, name.name))
            except KubeError as error:  # during an outage, the last keys stay valid
                # One that cannot be decrypted must not keep a new autoscaler from every service.
                is_refused = error.status == HTTPStatus.FORBIDDEN or (
                    error.status == HTTPStatus.INTERNAL_SERVER_ERROR and not secret.has_synced
                )
                refusals = refusals + 1 if is_refused else 0
                if refusals >= _MAX_REFUSALS:
                    self._store(secret, None, f"cannot be read: {error}")
            else:
                refusals = 0
                missing = f"does not exist in {name.namespace}"
                self._store(secret, content, "" if content else missing)
            await asyncio.sleep(delay_until_next_s("/".join(name), _POLL_EVERY_S, clock.time()))

    def _store(self, secret: _PolledSecret, content: Object | None, error: str) -> None:
        secret.has_synced = True
        if (content, error) != (secret.content, secret.error):
            secret.content, secret.error = content, error
            for key in secret.services:
                self._on_change(key)


def _secret_names(snapshot: ServiceSnapshot) -> set[_SecretName]:
    service = snapshot.service
    if not service or not service.key_sources:
        return set()
    return {_SecretName(service.namespace, name) for name, _ in service.key_sources.secrets}
