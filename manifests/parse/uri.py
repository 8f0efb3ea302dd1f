"""Where weights are kept."""

import re
from dataclasses import dataclass

from headrace_core.errors import BadField, BadInput, FieldPath

# How to get at the files behind each of KServe's other schemes.
_WAYS_ROUND = {
    "gs": "copy them with `gcloud storage cp -r`",
    "oci": "copy the image's /models with `podman create` and `podman cp`",
    "modelscope": "name the same model with hf://, or fetch it with `modelscope download`",
    **dict.fromkeys(("hdfs", "webhdfs"), "copy them with `hdfs dfs -get`"),
    **dict.fromkeys(("http", "https"), "download and unpack them"),
}


@dataclass(frozen=True)
class S3Uri:
    bucket: str  # empty leaves it to the storage configuration
    prefix: str  # no slash at either end

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}"


@dataclass(frozen=True)
class HubUri:
    repository: str
    revision: str

    def __str__(self) -> str:
        return f"hf://{self.repository}:{self.revision}"


@dataclass(frozen=True)
class ClaimUri:
    claim: str
    path: str


@dataclass(frozen=True)
class FolderUri:
    path: str


def parse_uri(text: str) -> S3Uri | HubUri | ClaimUri | FolderUri:
    text = text.strip()
    scheme, separator, rest = text.partition("://")
    if not text:
        raise BadInput("the weights' address is empty; write s3://BUCKET/PATH, hf://OWNER/MODEL")
    if blank := re.search(r"\$\{\w+\}|\{\{[^{}]*\}\}", text):
        raise BadInput(f"{blank[0]} was never filled in; put its value here, or use envsubst")
    if not separator:
        if typo := re.match(r"(s3|hf):/?", text, re.IGNORECASE):
            raise BadInput(f"{text!r} lacks a slash; write {typo[1]}://{text[typo.end() :]}")
        return FolderUri(text)
    match scheme.lower():
        case "s3":
            bucket, _, prefix = rest.partition("/")
            if not re.fullmatch(r"[\w.-]{0,255}", bucket, re.ASCII):
                raise BadInput(f"{bucket!r} is not a bucket name; write s3://BUCKET/PATH")
            return S3Uri(bucket, prefix.strip("/"))
        case "hf":
            repository, _, revision = rest.rstrip("/").partition(":")
            if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", repository, re.ASCII):
                raise BadInput(f"{text!r} names no model; write hf://OWNER/MODEL[:REVISION]")
            return HubUri(repository, revision or "main")
        case "pvc":
            claim, _, path = rest.partition("/")
            if not re.fullmatch(r"[a-z0-9][-a-z0-9.]*", claim) or ".." in path.split("/"):
                raise BadInput(f"{text!r} names no folder of a claim; write pvc://CLAIM/PATH")
            return ClaimUri(claim, path.strip("/"))
        case "file" if rest:
            return FolderUri(re.sub(r"^localhost(?=/)", "", _unescape(rest)))
    if page := re.fullmatch(r"huggingface\.co/([\w.-]+/[\w.-]+?)(\.git|/.*)?", rest):
        raise BadInput(f"weights cannot be read from a web page; write hf://{page[1]}")
    # The rest of the address is not repeated: it may hold a password or a signature.
    way = _WAYS_ROUND.get(scheme.lower().partition("+")[0], "copy them to a folder")
    raise BadInput(
        f"weights cannot be read from {scheme}://; use s3://, hf://, pvc://, file:// or a path: "
        f"{way}, then run `headrace push FOLDER s3://BUCKET/PATH`"
    )


def checked_uri(text: str, at: FieldPath, has_bucket: bool = False) -> str:
    """A field's address. `has_bucket` says that a storage configuration may supply one."""
    try:
        parsed = parse_uri(text)
    except BadInput as error:
        raise BadField(at, str(error)) from None
    if isinstance(parsed, S3Uri) and not parsed.bucket and not has_bucket:
        raise BadField(at, "names no bucket; write s3://BUCKET/PATH")
    return text.strip()


def _unescape(path: str) -> str:
    escapes = r"(?:%[0-9a-fA-F]{2})+"
    return re.sub(
        escapes, lambda m: bytes.fromhex(m[0].replace("%", "")).decode(errors="replace"), path
    )
