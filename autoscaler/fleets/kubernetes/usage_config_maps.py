"""Stores a cluster's usage as one ConfigMap for each day, in Headrace's own namespace."""

import base64
from http import HTTPStatus

from autoscaler.usage.ledger import ChangedElsewhere
from headrace_core.kube.client import CONFIG_MAPS, KubeClient, KubeError
from headrace_core.kube.objects import dig
from manifests.names import SYSTEM_NAMESPACE

_PREFIX, _ENTRY, _LABEL = "headrace-usage-", "usage.json.gz", "headrace.dev/usage"


class UsageConfigMaps:
    """Implements `UsageStore`. A day's version is its resourceVersion."""

    save_every_s = 30.0
    replicas_outlive_it = True

    def __init__(self, api: KubeClient) -> None:
        self._api = api

    async def dates(self) -> list[str]:
        listing = await self._api.list_all(
            CONFIG_MAPS.path(SYSTEM_NAMESPACE), lambda item: item["metadata"], labelSelector=_LABEL
        )
        return [metadata["name"].removeprefix(_PREFIX) for metadata in listing.items]

    async def load(self, date: str) -> tuple[bytes, str] | None:
        stored = await self._api.get(_path(date))
        if not stored:
            return None
        data = base64.b64decode(dig(stored, "binaryData", _ENTRY) or "")
        return data, stored["metadata"]["resourceVersion"]

    async def save(self, date: str, data: bytes, version: str) -> str:
        metadata = {"name": _PREFIX + date, "labels": {_LABEL: "true"}, "resourceVersion": version}
        body = {"metadata": metadata, "binaryData": {_ENTRY: base64.b64encode(data).decode()}}
        try:
            if version:
                saved = await self._api.request("PUT", _path(date), body)
            else:
                saved = await self._api.request("POST", CONFIG_MAPS.path(SYSTEM_NAMESPACE), body)
        except KubeError as error:
            if error.status == HTTPStatus.CONFLICT or (
                version and error.status == HTTPStatus.NOT_FOUND
            ):
                raise ChangedElsewhere(str(error)) from None
            raise
        return str(saved["metadata"]["resourceVersion"])

    async def delete(self, date: str) -> None:
        await self._api.delete(_path(date))

    def describe(self, date: str) -> str:
        return f"the ConfigMap {SYSTEM_NAMESPACE}/{_PREFIX}{date}"


def _path(date: str) -> str:
    return CONFIG_MAPS.path(SYSTEM_NAMESPACE, _PREFIX + date)
