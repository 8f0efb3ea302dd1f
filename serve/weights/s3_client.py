"""Configures boto3 from the environment, and translates its errors into messages for users."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import boto3
import botocore.session
import urllib3
from botocore import UNSIGNED, exceptions
from botocore.config import Config

from headrace_core.errors import BadInput, HeadraceError
from headrace_core.text import abridge
from manifests.stores.s3 import S3Uri
from serve.weights.connections import MAX_CONNECTIONS
from serve.weights.s3_transport import RangeTransport
from serve.weights.source import (
    MAX_REASON_CHARACTERS,
    SourceChanged,
    StoreBusy,
    StoreUnreachable,
    is_busy_status,
)

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_BAD_CREDENTIAL_CODES = (
    "InvalidAccessKeyId",
    "SignatureDoesNotMatch",
    "ExpiredToken",
    "InvalidToken",
)
# The keys of a storage-config entry, and the environment variables that they override.
_STORAGE_CONFIG_VARIABLES = {
    "endpoint_url": "AWS_ENDPOINT_URL",
    "ca_bundle": "AWS_CA_BUNDLE",
    "verify_ssl": "S3_VERIFY_SSL",
    "anonymous": "awsAnonymousCredential",
}
_BUSY_CODES = ("RequestTimeout", "Throttling", "IDPCommunicationError")  # which come with a 400
_AWS_ENDPOINT = re.compile(
    r"https?://s3(?:\.(?P<region>[a-z]{2}(?:-[a-z]+)+-\d))?\.amazonaws\.com/?"
)
_CONNECTION_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    urllib3.exceptions.HTTPError,
)


def endpoint_url(env: Mapping[str, str]) -> str | None:
    """Returns the S3 endpoint, or None to leave the choice to boto3.

    A scheme in the endpoint wins over S3_USE_HTTPS.
    """
    endpoint = (
        env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL") or env.get("S3_ENDPOINT")
    )
    if not endpoint:
        return None
    if "://" in endpoint:
        return endpoint
    scheme = "http" if _bool_variable(env, "S3_USE_HTTPS") is False else "https"
    return f"{scheme}://{endpoint}"


def _read_storage_config(env: Mapping[str, str]) -> dict[str, str]:
    """Returns the entry of KServe's storage-config Secret, with keys renamed to variables."""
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
        _STORAGE_CONFIG_VARIABLES.get(name, name): str(value)
        for name, value in entry.items()
        if value != ""
    }


def _bool_variable(env: Mapping[str, str], name: str) -> bool | None:
    """Parses a boolean variable. Returns None if it is unset or has another value."""
    return {"1": True, "true": True, "0": False, "false": False}.get(env.get(name, "").lower())


def _addressing_style(
    env: Mapping[str, str], endpoint: str | None
) -> Literal["auto", "virtual", "path"]:
    virtual = _bool_variable(env, "S3_USER_VIRTUAL_BUCKET")  # KServe's spelling
    if virtual is None:
        return "path" if endpoint else "auto"
    return "virtual" if virtual else "path"


def _ca_bundle(named: str | None, core: botocore.session.Session) -> str | None:
    """Returns the CAs that boto3 uses in place of its own, which a profile may name too."""
    return named or core.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")


def _was_cut_off(error: exceptions.SSLError) -> bool:
    """Tells a connection that ended during TLS, as in a restart, from a wrong setting."""
    return "EOF" in str(error.kwargs.get("error"))


class S3Bucket:
    """Holds a boto3 client for one bucket, and the settings that its error messages name."""

    def __init__(self, uri: S3Uri, max_attempts: int = 1) -> None:
        storage_config = _read_storage_config(os.environ)
        env = {**os.environ, **storage_config}
        if "AWS_ENDPOINT_URL" in storage_config:
            env.pop("AWS_ENDPOINT_URL_S3", None)
        self.uri = uri = replace(uri, bucket=uri.bucket or storage_config.get("bucket", ""))
        if not uri.bucket:
            raise BadInput(
                f"{uri} names no bucket, and neither does a storage configuration; "
                "outside a cluster write storageUri: s3://BUCKET/PATH"
            )
        ca_bundle = env.get("AWS_CA_BUNDLE")
        verify = _bool_variable(env, "S3_VERIFY_SSL") is not False
        if verify and ca_bundle and not Path(ca_bundle).exists():
            raise BadInput(f"AWS_CA_BUNDLE names {ca_bundle}, which does not exist")
        if not verify:
            urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
        endpoint = endpoint_url(env)
        # Given an endpoint, boto3 keeps it when AWS redirects to the bucket's region. So for AWS's
        # own it is given none, and derives the same one from the region.
        aws = _AWS_ENDPOINT.fullmatch(endpoint or "")
        region = (aws and aws["region"]) or storage_config.get("region") or env.get("AWS_REGION")
        try:
            core = botocore.session.get_session()
            session = boto3.Session(
                botocore_session=core,
                aws_access_key_id=storage_config.get("access_key_id"),
                aws_secret_access_key=storage_config.get("secret_access_key"),
                region_name=region,
            )
            self._anonymous = (
                _bool_variable(env, "awsAnonymousCredential") or not session.get_credentials()
            )
            connect_timeout_s = float(env.get("S3_CONNECT_TIMEOUT", 15))
            read_timeout_s = float(env.get("S3_READ_TIMEOUT", 30))
            config = Config(  # type: ignore[call-arg]  # the stubs lack a documented option
                signature_version=UNSIGNED if self._anonymous else None,
                connect_timeout=connect_timeout_s,
                read_timeout=read_timeout_s,
                retries={"mode": "standard", "total_max_attempts": max_attempts},
                ignore_configured_endpoint_urls=True if aws else None,
                max_pool_connections=MAX_CONNECTIONS,
                # Many S3-compatible servers refuse the checksums that boto3 adds by default.
                request_checksum_calculation="when_required",
                response_checksum_validation="when_required",
                s3={
                    "addressing_style": _addressing_style(env, endpoint),
                    "use_accelerate_endpoint": bool(_bool_variable(env, "S3_USE_ACCELERATE")),
                },
            )
            self.client: S3Client = session.client(
                "s3",
                endpoint_url=None if aws else endpoint,
                use_ssl=not (aws and aws[0].startswith("http:")),
                verify=(ca_bundle or None) if verify else False,  # None uses boto3's own CAs
                config=config,
            )
            if self.client.meta.endpoint_url.startswith("https:"):
                timeout = urllib3.Timeout(connect=connect_timeout_s, read=read_timeout_s)
                transport = RangeTransport(verify, _ca_bundle(ca_bundle, core), timeout)
                send: Callable[..., Any] = transport.send
                self.client.meta.events.register("before-send.s3.GetObject", send)
        except (exceptions.BotoCoreError, ValueError, OSError) as error:
            raise BadInput(f"the S3 settings are wrong: {error}") from None
        self.endpoint = endpoint or self.client.meta.endpoint_url

    @contextmanager
    def translate_errors(self, action: str) -> Iterator[None]:
        """Turns boto3's errors into Headrace's. `action` completes "cannot ..."."""
        try:
            yield
        except exceptions.ClientError as error:
            raise self._translate_response(error, action) from None
        except exceptions.SSLError as error:
            if _was_cut_off(error):
                raise StoreUnreachable(
                    f"cannot {action}: {self.endpoint} dropped the connection: "
                    f"{error.kwargs.get('error')}"
                ) from None
            raise HeadraceError(
                f"cannot {action}: TLS with {self.endpoint} failed ({error.kwargs.get('error')}); "
                "for a private CA set AWS_CA_BUNDLE, or for a plain HTTP server write http://"
            ) from None
        except _CONNECTION_ERRORS as error:
            raise StoreUnreachable(
                f"cannot {action}: {self.endpoint} did not answer: {error}"
            ) from None
        except exceptions.BotoCoreError as error:
            raise HeadraceError(f"cannot {action}: {error}") from None

    def _translate_response(self, error: exceptions.ClientError, action: str) -> HeadraceError:
        code = error.response.get("Error", {}).get("Code", "")
        metadata = error.response.get("ResponseMetadata", {})
        status = metadata.get("HTTPStatusCode", 0)
        said = abridge(error.response.get("Error", {}).get("Message") or "", MAX_REASON_CHARACTERS)
        reason = f"{code} in {error.operation_name}" + (f": {said}" if said else "")
        prefix = f"cannot {action}"
        if code == "NoSuchBucket":
            return BadInput(f"{prefix}: bucket {self.uri.bucket} does not exist at {self.endpoint}")
        if code in ("PreconditionFailed", "NoSuchKey", "InvalidRange", "412"):
            return SourceChanged(f"{prefix}: it changed during the download")
        if code in _BAD_CREDENTIAL_CODES:
            return HeadraceError(
                f"{prefix}: {self.endpoint} refused the credentials ({reason}); "
                "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            )
        if status in (401, 403) and self._anonymous:
            return HeadraceError(
                f"{prefix}: access denied without credentials ({reason}); "
                "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
            )
        if status in (401, 403):
            return HeadraceError(f"{prefix}: access denied to these credentials ({reason})")
        message = f"{prefix}: {self.endpoint} answered {status} ({reason})"
        if is_busy_status(status) or code in _BUSY_CODES:
            return StoreBusy(message, metadata.get("HTTPHeaders", {}))
        return HeadraceError(message)
