"""Tests loading YAML and JSON as people save them, and the limits on their size."""

import json

import pytest
import yaml

from headrace_core.errors import BadInput
from tests.manifests.builders import LLAMA, read_text

LLAMA_OBJECT = yaml.safe_load(LLAMA)
VARIATIONS = {
    "crlf": LLAMA.replace("\n", "\r\n"),
    "bom": "\ufeff" + LLAMA,
    "utf-16": LLAMA.encode("utf-16"),
    "utf-16 without a mark": LLAMA.encode("utf-16-be"),
    "utf-32": LLAMA.encode("utf-32"),
    "joined files": f"\ufeff---\n\ufeff{LLAMA}",
    "comments in a code page": f"# café\n{LLAMA}".replace("per replica", "réplica").encode(
        "cp1252"
    ),
    "json": json.dumps(LLAMA_OBJECT),
    "json with tabs": json.dumps(LLAMA_OBJECT, indent="\t"),
    "quoted numbers": LLAMA.replace(": 2", ': "2"', 1).replace(": 8", ": '8'"),
    "trailing tabs": LLAMA.replace("\n", "\t\n"),
    "empty documents": f"---\n# nothing\n---\n{LLAMA}---\n",
    "other kinds": f"kind: Namespace\nmetadata: {{name: a}}\n---\n{LLAMA}",
    "a list": json.dumps({"kind": "List", "items": [LLAMA_OBJECT]}),
    "empty fields": LLAMA + "      args:\n      env:\n",
    "an export": LLAMA.replace("  name: llama", "  name: llama\n  uid: x") + "status: {url: x}\n",
    "a merge": LLAMA.replace("    minReplicas: 2", "    <<: {minReplicas: 2, maxReplicas: 1}"),
}


@pytest.mark.parametrize("variation", VARIATIONS)
def test_ordinary_variations_read_like_the_clean_file(variation):
    assert read_text(VARIATIONS[variation]) == read_text(LLAMA)


def test_text_is_kept_as_written():
    env = "[{name: A, value: no}, {name: B, value: 1.10}, {name: C, value: 2026-01-01}]"
    (service,) = read_text(f"{LLAMA}      env: {env}\n      args: [--max-model-len, 4096]\n")
    assert service.env == {"A": "no", "B": "1.10", "C": "2026-01-01"}
    assert service.engine_args == ("--max-model-len", "4096")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * (1 << 20) + "\n", "limit of 1 MiB"),
        ("a: " + "[" * 5000, "nested deeper"),
        ("a: &a [*a]", "nested deeper"),
        (
            "a0: &a0 [1]\n"
            + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i},' * 9}]\n" for i in range(12)),
            "expands to more than",
        ),
        (f"a: &a {'x' * 200_000}\nb: [{'*a,' * 10_000}]", "limit of 4 MiB of text"),
        (b"name: caf\xe9", "not UTF-8"),
        ("just words", "not a manifest"),
    ],
    ids=range(7),
)
def test_input_past_a_limit_is_refused(text, message):
    with pytest.raises(BadInput, match=message):
        read_text(text)
