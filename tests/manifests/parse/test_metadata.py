"""Tests the validation of Headrace's own annotations."""

import pytest

from headrace_core.errors import BadField
from manifests.kinds.inference_service.interpret import parse_inference_service
from tests.manifests.builders import annotated


def test_a_misspelt_headrace_annotation_is_refused():
    with pytest.raises(BadField, match=r"did you mean headrace\.dev/engine"):
        parse_inference_service(annotated({"headrace.dev/engin": "vllm"}))
