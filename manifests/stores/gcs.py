"""Describes Google Cloud Storage as a store, with the Secret that KServe reads for it."""

import re
from dataclasses import dataclass
from typing import Self

from headrace_core.errors import BadInput
from headrace_core.kube.objects import Object
from manifests.stores.store import Credentials, StoreUri, entry_names, secret_variable

# KServe mounts the key as a file. A variable reaches a replica under `up` in the same way as a pod.
KEY_VARIABLE = "GOOGLE_APPLICATION_CREDENTIALS_JSON"
_KEY_ENTRY = "gcloud-application-credentials.json"


def _find_key(account: Object, secrets: list[Object]) -> Credentials:
    """Takes a service account's key from the first Secret that has one, if one does."""
    for secret in secrets:
        if _KEY_ENTRY in entry_names(secret):
            return Credentials((secret_variable(KEY_VARIABLE, secret, _KEY_ENTRY),))
    return Credentials()


@dataclass(frozen=True)
class GcsUri(StoreUri):
    """A prefix or an object in a bucket: `gs://BUCKET/PATH`."""

    schemes = ("gs",)
    reader = "serve.weights.gcs:open_reader"
    credentials = _find_key

    bucket: str
    prefix: str  # without a slash at either end

    @classmethod
    def parse(cls, scheme: str, location: str) -> Self:
        bucket, _, prefix = location.partition("/")
        if not re.fullmatch(r"[a-z0-9][a-z0-9._-]{0,221}", bucket):
            raise BadInput("the address names no bucket; write gs://BUCKET/PATH, in lowercase")
        return cls(bucket, prefix.strip("/"))

    def __str__(self) -> str:
        return f"gs://{self.bucket}/{self.prefix}"
