"""Tests the translation of KServe's flags into vLLM's."""

import pytest

from headrace_core.errors import BadField
from manifests.parse.kserve_to_vllm import to_vllm_args
from tests.manifests.builders import parse_with_args


def test_vllm_gets_no_flag_that_only_kserve_knows():
    service = parse_with_args("--task", "text_embedding", "--enable_docs_url=True", "--dtype=half")
    assert to_vllm_args(service.engine_args) == [
        "--runner=pooling",
        "--convert=embed",
        "--dtype=half",
    ]
    assert service.warnings[0].startswith("--enable-docs-url is ignored")
    with pytest.raises(BadField, match="'fill_mask' has no route"):
        parse_with_args("--task=fill_mask")
