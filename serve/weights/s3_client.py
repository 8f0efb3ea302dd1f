"""Configures boto3 from the environment, and words its errors."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import boto3
import urllib3
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from headrace_core.errors import BadInput, HeadraceError
from manifests.parse.uri import S3Uri
from serve.weights.download import THREADS
from serve.weights.source import SourceChanged, StoreUnreachable

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_REFUSED_KEYS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "ExpiredToken", "InvalidToken")
_STORED_SETTINGS = {
    "endpoint_url": "AWS_ENDPOINT_URL",
    "ca_bundle": "AWS_CA_BUNDLE",
    "verify_ssl": "S3_VERIFY_SSL",
    "anonymous": "awsAnonymousCredential",
}
_BROKEN_OFF = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    urllib3.exceptions.HTTPError,
)


def endpoint_url(env: Mapping[str, str]) -> str | None:
    """None leaves the choice to boto3. A scheme in the endpoint wins over S3_USE_HTTPS."""
    endpoint = (
        env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL") or env.get("S3_ENDPOINT")
    )
    if not endpoint or "://" in endpoint:
        return endpoint or None
    return ("http://" if _switch(env, "S3_USE_HTTPS") is False else "https://") + endpoint


def _storage_config(env: Mapping[str, str]) -> dict[str, str]:
    """An entry of KServe's storage-config Secret, its settings renamed to their variables."""
    try:
        entry = json.loads(env.get("STORAGE_CONFIG") or "{}")
        entry |= json.loads(env.get("STORAGE_OVERRIDE_CONFIG") or "{}")
    except (ValueError, TypeError):
        raise BadInput("the storage configuration is not a JSON object") from None
    if entry.get("type", "s3") != "s3":
        raise BadInput(f"the storage configuration's type is {entry['type']}; only s3 is supported")
    if entry.get("cabundle_configmap"):  # then the pod's AWS_CA_BUNDLE has the right path
        entry.pop("ca_bundle", None)
    return {
        _STORED_SETTINGS.get(name, name): str(value) for name, value in entry.items() if value != ""
    }


def _switch(env: Mapping[str, str], name: str) -> bool | None:
    return {"1": True, "true": True, "0": False, "false": False}.get(env.get(name, "").lower())


class Bucket:
    """A client, and enough about it to say what went wrong."""

    def __init__(self, uri: S3Uri) -> None:
        stored = _storage_config(os.environ)
        env = {**os.environ, **stored}
        if "AWS_ENDPOINT_URL" in stored:
            env.pop("AWS_ENDPOINT_URL_S3", None)
        self.uri = uri = replace(uri, bucket=uri.bucket or stored.get("bucket", ""))
        if not uri.bucket:
            raise BadInput(
                f"{uri} names no bucket, and neither does a storage configuration; "
                "outside a cluster write storageUri: s3://BUCKET/PATH"
            )
        bundle = env.get("AWS_CA_BUNDLE")
        verify = _switch(env, "S3_VERIFY_SSL") is not False
        if verify and bundle and not Path(bundle).exists():
            raise BadInput(f"AWS_CA_BUNDLE names {bundle}, which does not exist")
        if not verify:
            urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
        style: Any = {True: "virtual", False: "path"}.get(
            _switch(env, "S3_USER_VIRTUAL_BUCKET"),  # type: ignore[arg-type]
            "auto",
        )
        try:
            session = boto3.Session(
                aws_access_key_id=stored.get("access_key_id"),
                aws_secret_access_key=stored.get("secret_access_key"),
                region_name=stored.get("region") or env.get("AWS_REGION"),
            )
            self.anonymous = _switch(env, "awsAnonymousCredential") or not session.get_credentials()
            self.read_timeout_s = float(env.get("S3_READ_TIMEOUT", 30))
            config = Config(
                signature_version=UNSIGNED if self.anonymous else None,
                connect_timeout=float(env.get("S3_CONNECT_TIMEOUT", 15)),
                read_timeout=self.read_timeout_s,
                retries={"mode": "standard", "total_max_attempts": 3},
                max_pool_connections=THREADS,
                # Many S3-compatible servers refuse the checksums that boto3 adds by default.
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
                s3={
                    "addressing_style": style,
                    "use_accelerate_endpoint": bool(_switch(env, "S3_USE_ACCELERATE")),
                },
            )
            self.client: S3Client = session.client(
                "s3",
                endpoint_url=endpoint_url(env),
                verify=verify and (bundle or None),
                config=config,
            )
        except (exceptions.BotoCoreError, ValueError) as error:
            raise BadInput(f"the S3 settings are wrong: {error}") from None
        self.endpoint = self.client.meta.endpoint_url

    @contextmanager
    def explained(self, action: str) -> Iterator[None]:
        """Turns boto3's errors into ours. `action` completes "cannot ..."."""
        try:
            yield
        except exceptions.ClientError as error:
            raise self._explain(error, action) from None
        except exceptions.SSLError as error:
            raise HeadraceError(
                f"cannot {action}: TLS with {self.endpoint} failed ({error.kwargs.get('error')}); "
                "for a private CA set AWS_CA_BUNDLE, or for a plain HTTP server write http://"
            ) from None
        except _BROKEN_OFF as error:
            raise StoreUnreachable(
                f"cannot {action}: {self.endpoint} did not answer: {error}"
            ) from None
        except exceptions.BotoCoreError as error:
            raise HeadraceError(f"cannot {action}: {error}") from None

    def _explain(self, error: exceptions.ClientError, action: str) -> HeadraceError:
        code = error.response.get("Error", {}).get("Code", "")
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        cannot = f"cannot {action}"
        if code == "NoSuchBucket":
            return BadInput(f"{cannot}: bucket {self.uri.bucket} does not exist at {self.endpoint}")
        if code in ("PreconditionFailed", "NoSuchKey", "InvalidRange"):
            return SourceChanged(f"{cannot}: it changed during the download")
        if code in _REFUSED_KEYS:
            return HeadraceError(
                f"{cannot}: {self.endpoint} refused the credentials ({code}); "
                "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )
        if status in (401, 403) and self.anonymous:
            return HeadraceError(
                f"{cannot}: access denied without credentials; "
                "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
            )
        if status in (401, 403):
            return HeadraceError(f"{cannot}: access denied to these credentials ({code})")
        kind = StoreUnreachable if status >= 500 or status == 429 else HeadraceError
        return kind(f"{cannot}: {self.endpoint} answered {status}: {error}")
