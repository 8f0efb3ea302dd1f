"""Parses storage URIs, which say where a model's weights are."""

import re

from headrace_core.errors import BadField, BadInput, FieldPath
from manifests.stores import STORES
from manifests.stores.folders import FolderUri
from manifests.stores.s3 import S3Uri
from manifests.stores.store import StoreUri

# How a user gets the files behind each scheme that KServe reads and Headrace does not.
_WORKAROUNDS = {
    "modelscope": "name the same model with hf://, or fetch it with `modelscope download`",
    **dict.fromkeys(("hdfs", "webhdfs"), "copy them with `hdfs dfs -get`"),
}
_AZURE_SCHEMES = ("abfs", "abfss", "wasb", "wasbs", "az", "azure")


def parse_uri(text: str) -> StoreUri:
    """Parses a storage URI. Raises `BadInput`, whose message says what to write instead."""
    text = text.strip()
    if not text:
        raise BadInput("the weights' address is empty; write s3://BUCKET/PATH, hf://OWNER/MODEL")
    if placeholder := re.search(r"\$\{\w+\}|\{\{[^{}]*\}\}", text):
        raise BadInput(f"{placeholder[0]} was never filled in; put its value here, or use envsubst")
    scheme, separator, location = text.partition("://")
    if not separator:
        if typo := re.match(r"(s3|gs|hf|https?|oci|oci\+native):/?", text, re.IGNORECASE):
            fixed = without_query(f"{typo[1]}://{text[typo.end() :]}")
            raise BadInput(f"the address lacks a slash; write {fixed}")
        return FolderUri(text)
    for store in STORES:
        if scheme.lower() in store.schemes and (uri := store.parse(scheme.lower(), location)):
            return uri
    if scheme.lower().startswith("oci+"):
        raise BadInput(
            f"{scheme}:// is not read; write oci://, or oci+native:// for an image volume"
        )
    if scheme.lower() in _AZURE_SCHEMES:
        raise BadInput(
            f"{scheme}:// is not read; write https://ACCOUNT.blob.core.windows.net/CONTAINER/PATH"
        )
    # The message repeats only the scheme, since the rest may hold a password or a signature.
    workaround = _WORKAROUNDS.get(scheme.lower().partition("+")[0], "copy them to a folder")
    supported = ", ".join(dict.fromkeys(f"{store.schemes[0]}://" for store in STORES))
    raise BadInput(
        f"weights cannot be read from {scheme}://; use {supported} or a path: "
        f"{workaround}, then run `headrace push FOLDER s3://BUCKET/PATH`"
    )


def without_query(text: str) -> str:
    """Returns a URI for a message or a name. A web address loses its query, which may be secret."""
    return re.split("[?#]", text)[0] if re.match("https?://", text, re.IGNORECASE) else text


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
