"""Parses storage URIs, which say where a model's weights are."""

import re
from dataclasses import dataclass

from headrace_core.errors import BadField, BadInput, FieldPath

# How a user gets the files behind each scheme that KServe reads and Headrace does not.
_WORKAROUNDS = {
    "gs": "copy them with `gcloud storage cp -r`",
    "oci": "copy the image's /models with `podman create` and `podman cp`",
    "modelscope": "name the same model with hf://, or fetch it with `modelscope download`",
    **dict.fromkeys(("hdfs", "webhdfs"), "copy them with `hdfs dfs -get`"),
    **dict.fromkeys(("http", "https"), "download and unpack them"),
}


@dataclass(frozen=True)
class S3Uri:
    """A prefix in an S3 bucket: `s3://BUCKET/PREFIX`."""

    bucket: str  # empty if the storage configuration supplies it
    prefix: str  # without a slash at either end

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}"


@dataclass(frozen=True)
class HubUri:
    """A model on the Hugging Face Hub: `hf://OWNER/MODEL:REVISION`."""

    repository: str
    revision: str

    def __str__(self) -> str:
        return f"hf://{self.repository}:{self.revision}"


@dataclass(frozen=True)
class ClaimUri:
    """A folder in a PersistentVolumeClaim: `pvc://CLAIM/PATH`."""

    claim: str
    path: str


@dataclass(frozen=True)
class FolderUri:
    """A local folder: `file://PATH`, or a plain path."""

    path: str


def parse_uri(text: str) -> S3Uri | HubUri | ClaimUri | FolderUri:
    """Parses a storage URI. Raises `BadInput`, whose message says what to write instead."""
    text = text.strip()
    if not text:
        raise BadInput("the weights' address is empty; write s3://BUCKET/PATH, hf://OWNER/MODEL")
    if placeholder := re.search(r"\$\{\w+\}|\{\{[^{}]*\}\}", text):
        raise BadInput(f"{placeholder[0]} was never filled in; put its value here, or use envsubst")
    scheme, separator, location = text.partition("://")
    if not separator:
        if typo := re.match(r"(s3|hf):/?", text, re.IGNORECASE):
            raise BadInput(f"{text!r} lacks a slash; write {typo[1]}://{text[typo.end() :]}")
        return FolderUri(text)
    match scheme.lower():
        case "s3":
            bucket, _, prefix = location.partition("/")
            if not re.fullmatch(r"[\w.-]{0,255}", bucket, re.ASCII):
                raise BadInput(f"{bucket!r} is not a bucket name; write s3://BUCKET/PATH")
            return S3Uri(bucket, prefix.strip("/"))
        case "hf":
            repository, _, revision = location.rstrip("/").partition(":")
            if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", repository, re.ASCII):
                raise BadInput(f"{text!r} names no model; write hf://OWNER/MODEL[:REVISION]")
            return HubUri(repository, revision or "main")
        case "pvc":
            claim, _, path = location.partition("/")
            if not re.fullmatch(r"[a-z0-9][-a-z0-9.]*", claim) or ".." in path.split("/"):
                raise BadInput(f"{text!r} names no folder of a claim; write pvc://CLAIM/PATH")
            return ClaimUri(claim, path.strip("/"))
        case "file" if location:
            return FolderUri(re.sub(r"^localhost(?=/)", "", _percent_decode(location)))
    if hub_page := re.fullmatch(r"huggingface\.co/([\w.-]+/[\w.-]+?)(\.git|/.*)?", location):
        raise BadInput(f"weights cannot be read from a web page; write hf://{hub_page[1]}")
    # The message repeats only the scheme, since the rest may hold a password or a signature.
    workaround = _WORKAROUNDS.get(scheme.lower().partition("+")[0], "copy them to a folder")
    raise BadInput(
        f"weights cannot be read from {scheme}://; use s3://, hf://, pvc://, file:// or a path: "
        f"{workaround}, then run `headrace push FOLDER s3://BUCKET/PATH`"
    )


def validate_uri(text: str, path: FieldPath, bucket_is_optional: bool = False) -> str:
    """Returns the URI in a manifest's field, without blanks around it. Raises `BadField`.

    The bucket is optional where a storage configuration may supply it.
    """
    try:
        uri = parse_uri(text)
    except BadInput as error:
        raise BadField(path, str(error)) from None
    if isinstance(uri, S3Uri) and not uri.bucket and not bucket_is_optional:
        raise BadField(path, "names no bucket; write s3://BUCKET/PATH")
    return text.strip()


def _percent_decode(text: str) -> str:
    """Decodes `%20` and its like. An import contract keeps `urllib` out of this package."""
    return re.sub(
        r"(?:%[0-9a-fA-F]{2})+",
        lambda escapes: bytes.fromhex(escapes[0].replace("%", "")).decode(errors="replace"),
        text,
    )
