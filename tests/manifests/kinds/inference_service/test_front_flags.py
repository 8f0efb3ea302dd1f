"""Tests the flags that the gateway honours in vLLM's place, and the warning of clashing names."""

import json

import pytest

from manifests.spec import Cors
from tests.manifests.builders import parse_with_args, read_text
from tests.testbed.product import manifest


def test_further_served_names_are_aliases_and_restart_nothing():
    service = parse_with_args("--served-model-name", "chat", "legacy", "chat")
    assert (service.served_name, service.aliases, service.warnings) == ("chat", ("legacy",), ())
    assert service.revision == parse_with_args("--served-model-name", "chat").revision


def test_cors_flags_are_read_as_vllm_reads_them():
    assert parse_with_args("--allow-credentials").cors is None
    flags = [
        '--allowed_origins=["https://a"]',
        "--allowed-methods",
        '["POST"]',
        "--allow-credentials",
    ]
    assert parse_with_args(*flags).cors == Cors(("https://a",), ("POST",), ("*",), True)


@pytest.mark.parametrize("value", ["https://a", '"https://a"', "[1]", '["a\\r\\nb: c"]'])
def test_origins_that_are_no_list_of_text_are_warned_of(value):
    service = parse_with_args(f"--allowed-origins={value}")
    assert service.cors is None
    assert "takes a JSON list" in service.warnings[0]


@pytest.mark.parametrize(
    ("search_key", "support_key", "is_ambiguous"),
    [("a", "b", False), ("a", "a", True), ("", "b", True), ("", "", True)],
)
def test_a_name_that_no_key_settles_is_warned_of(search_key, support_key, is_ambiguous):
    manifests = [
        manifest(
            "chat", metadata={"namespace": ns}, model={"args": [f"--api-key={k}"] if k else []}
        )
        for ns, k in (("search", search_key), ("support", support_key))
    ]
    search, support = read_text(json.dumps(manifests))
    assert search.warnings == ()
    assert ["search/chat has it too" in each for each in support.warnings] == [True] * is_ambiguous
