"""Tests the parsing of storage URIs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace_core.errors import BadField, BadInput
from manifests.parse.uri import parse_uri
from manifests.stores.azure import AzureUri
from manifests.stores.folders import FolderUri
from manifests.stores.gcs import GcsUri
from manifests.stores.hub import HubUri
from manifests.stores.image import ImageUri
from manifests.stores.s3 import S3Uri
from manifests.stores.web import WebUri
from tests.manifests.builders import parse_with_args

AZURE = "a.blob.core.windows.net"
DIGEST = "sha256:" + "a" * 64


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("hdfs://b/m", "use s3://, hf://, oci://, gs://, https://, pvc://, file:// or .*push"),
        ("gs:///m", "names no bucket"),
        ("gs:/b/m", "write gs://b/m"),
        ("abfss://c@a.dfs.core.windows.net/m", "write https://ACCOUNT.blob"),
        ("https://a.blob.core.windows.net/?sig=hidden", "names no container"),
        ("https://a.file.core.windows.net/share/m?sig=hidden", "mount it as a claim"),
        ("https://example.com/models/?sig=hidden", "folder cannot be listed"),
        ("https://example.com/org/model.git", "clone it with git-lfs"),
        ("https://example.com:99999/m.zip", "no URL"),
        ("https://example.com/m.zip#sha256=hidden", "64 hexadecimal"),
        ("https:/example.com/m.zip?sig=hidden", "write https://example.com/m.zip$"),
        ("oci+fetch://r.example/m:1", "write oci://, or oci.native://"),
        ("oci:/r.example/m", "write oci://r.example/m"),
        ("oci://", "names no image"),
        ("oci://r.example/Model:1", "lowercase"),
        ("oci://r.example/a/../m", "names no image"),
        ("oci://r.example/m:", "tag is wrong"),
        ("oci://r.example/m:1?sig=hidden", "tag is wrong"),
        ("oci://r.example/m@sha256:abc", "64 hexadecimal"),
        ("oci://r.example:99999/m", "no HOST or HOST:PORT"),
        ("oci://https://r.example/m", "only one scheme"),
        ("oci://me:hidden@r.example/m", "imagePullSecrets"),
        ("oci://r.example/" + "m" * 300, "limit of 255"),
        ("modelscope://a/b", "with hf://"),
        ("https://huggingface.co/org/model/tree/main", "write hf://org/model$"),
        ("https://me:hidden@example.com/m.zip?sig=hidden", "takes no login"),
        ("s3://b/${MODEL}", "never filled in"),
    ],
)
def test_unsupported_uris_are_refused_with_a_workaround(uri, message):
    with pytest.raises(BadField, match=message) as refusal:
        parse_with_args(uri=uri)
    assert "hidden" not in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "uri"),
    [
        ("s3://b/m/", S3Uri("b", "m")),
        ("S3://b", S3Uri("b", "")),
        ("s3://b/a b#c?d", S3Uri("b", "a b#c?d")),
        ("hf://org/model", HubUri("org/model", "main")),
        ("hf://org/model:refs/pr/1", HubUri("org/model", "refs/pr/1")),
        ("hf://org/model/q4/a.gguf:v1", HubUri("org/model", "v1", "q4/a.gguf")),
        ("gs://b/m/", GcsUri("b", "m")),
        (f"https://{AZURE}/c/my%20m/?sig=x", AzureUri(AZURE, "c", "my m", "sig=x")),
        ("https://a.dfs.core.windows.net/c", AzureUri(AZURE, "c", "")),
        (
            "https://a.z12.blob.storage.azure.net/c",
            AzureUri("a.z12.blob.storage.azure.net", "c", ""),
        ),
        (f"https://{AZURE}.example/a.zip", WebUri(f"https://{AZURE}.example/a.zip")),
        (f"http://[::1]:80/a?x=1#sha256={'A' * 64}", WebUri("http://[::1]:80/a", "x=1", "a" * 64)),
        ("file:///my%20models/a", FolderUri("/my models/a")),
        ("oci://r.example:5000/a/m:1.5", ImageUri("r.example:5000", "a/m", "1.5")),
        ("oci://localhost:5000/m", ImageUri("localhost:5000", "m")),
        ("oci://[::1]:5000/m", ImageUri("[::1]:5000", "m")),
        ("OCI+native://team/m:1", ImageUri("", "team/m", "1", native=True)),
        (f"oci://r.example/m:1@{DIGEST}", ImageUri("r.example", "m", "1", DIGEST)),
        ("models/a", FolderUri("models/a")),
    ],
)
def test_supported_uris_are_parsed(text, uri):
    assert parse_uri(text) == uri


@given(st.lists(st.sampled_from([*"a/:@._-A1 ", "r.example", "5000", DIGEST]), max_size=8))
def test_an_image_s_address_is_refused_or_survives_being_printed(pieces):
    try:
        uri = parse_uri("oci://" + "".join(pieces))
    except BadInput:
        return
    assert parse_uri(str(uri)) == uri


@given(
    st.sampled_from(["gs://", "https://", "https://h/", f"https://{AZURE}/", "hf://a/b/"]),
    st.lists(st.sampled_from([*"a/.:@%[]# \0é", "%2F", ".gguf", "99999"]), max_size=6),
)
def test_any_address_is_parsed_or_refused_without_its_signature(start, rest):
    signature = "?sig=hidden" if start.startswith("https") else ""
    try:
        shown = repr(uri := parse_uri(start + "".join(rest) + signature)) + str(uri)
    except BadInput as error:
        shown = str(error)
    assert "hidden" not in shown
