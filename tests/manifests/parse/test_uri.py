"""Tests the parsing of storage URIs."""

import pytest

from headrace_core.errors import BadField
from manifests.parse.uri import FolderUri, HubUri, S3Uri, parse_uri
from tests.manifests.builders import parse_with_args


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("oci://registry.example.com/m:1", "podman cp.*headrace push"),
        ("modelscope://a/b", "with hf://"),
        ("https://huggingface.co/org/model/tree/main", "write hf://org/model$"),
        ("https://me:hidden@example.com/m.zip?sig=hidden", "download and unpack"),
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
        ("file:///my%20models/a", FolderUri("/my models/a")),
        ("models/a", FolderUri("models/a")),
    ],
)
def test_supported_uris_are_parsed(text, uri):
    assert parse_uri(text) == uri
