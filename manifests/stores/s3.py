"""Describes S3 as a store, with the Secrets and annotations by which KServe configures it."""

import re
from dataclasses import dataclass
from typing import Self

from headrace_core.errors import BadInput
from headrace_core.kube.objects import Object, dig
from manifests.stores.store import Credentials, StoreUri, entry_names, secret_variable

_ACCESS_KEY_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
# The two spellings of the access key's id and secret among a Secret's entries.
_ACCESS_KEY_ENTRIES = (_ACCESS_KEY_VARIABLES, ("awsAccessKeyID", "awsSecretAccessKey"))
_KSERVE_PREFIX = "serving.kserve.io/"
_VARIABLE_BY_ANNOTATION = {
    "s3-endpoint": "S3_ENDPOINT",
    "s3-usehttps": "S3_USE_HTTPS",
    "s3-region": "AWS_DEFAULT_REGION",
    "s3-verifyssl": "S3_VERIFY_SSL",
    "s3-useanoncredential": "awsAnonymousCredential",
    "s3-usevirtualbucket": "S3_USER_VIRTUAL_BUCKET",
    "s3-useaccelerate": "S3_USE_ACCELERATE",
    "s3-cabundle": "AWS_CA_BUNDLE",
}


def _from_service_account(account: Object, secrets: list[Object]) -> Credentials:
    """Takes the S3 access key from the first Secret that has one, and the S3 settings beside it."""
    secret, env = _find_access_key(secrets)
    if not secret:
        # With cloud identity there is no key. The settings are then on the ServiceAccount, or on
        # any of its Secrets.
        secret = next(filter(_s3_annotations, secrets), {})
    annotations = _s3_annotations(account) | _s3_annotations(secret)
    entries = entry_names(secret)
    for annotation, variable in _VARIABLE_BY_ANNOTATION.items():
        if annotation in annotations:
            env.append({"name": variable, "value": annotations[annotation]})
        elif variable in entries:
            env.append(secret_variable(variable, secret, variable))
    if "AWS_ENDPOINT_URL" in entries and "s3-endpoint" not in annotations:
        env.append(secret_variable("AWS_ENDPOINT_URL", secret, "AWS_ENDPOINT_URL"))
    if "AWS_SESSION_TOKEN" in entries:
        env.append(secret_variable("AWS_SESSION_TOKEN", secret, "AWS_SESSION_TOKEN"))
    return Credentials(tuple(env), annotations.get("s3-cabundle-configmap", ""))


def _find_access_key(secrets: list[Object]) -> tuple[Object, list[Object]]:
    """Returns the first Secret with an S3 access key and the key's variables, or both empty."""
    id_variable, key_variable = _ACCESS_KEY_VARIABLES
    for secret in secrets:
        for id_entry, secret_entry in _ACCESS_KEY_ENTRIES:
            if secret_entry in entry_names(secret):
                return secret, [
                    secret_variable(id_variable, secret, id_entry),
                    secret_variable(key_variable, secret, secret_entry),
                ]
    return {}, []


def _s3_annotations(item: Object) -> dict[str, str]:
    """Returns KServe's S3 annotations of a Secret or a ServiceAccount, without their prefix."""
    annotations = dig(item, "metadata", "annotations")
    if not isinstance(annotations, dict):
        return {}
    return {
        name.removeprefix(_KSERVE_PREFIX): str(value)
        for name, value in annotations.items()
        if name.startswith(f"{_KSERVE_PREFIX}s3-")
    }


@dataclass(frozen=True)
class S3Uri(StoreUri):
    """A prefix in an S3 bucket: `s3://BUCKET/PREFIX`."""

    schemes = ("s3",)
    reader = "serve.weights.s3:S3Source"
    credentials = _from_service_account

    bucket: str  # empty if the storage configuration supplies it
    prefix: str  # without a slash at either end

    @classmethod
    def parse(cls, scheme: str, location: str) -> Self:
        bucket, _, prefix = location.partition("/")
        if not re.fullmatch(r"[\w.-]{0,255}", bucket, re.ASCII):
            raise BadInput(f"{bucket!r} is not a bucket name; write s3://BUCKET/PATH")
        return cls(bucket, prefix.strip("/"))

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}"
