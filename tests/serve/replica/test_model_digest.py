"""Tests which changes of a replica's settings stop it from resuming another's streams."""

import pytest

from serve.replica.model_digest import model_digest

PLAIN = model_digest("vllm", "weights", [])


def test_flags_that_do_not_touch_the_model_leave_it_the_same():
    assert model_digest("vllm", "weights", ["--max-model-len=9", "--enforce-eager"]) == PLAIN


@pytest.mark.parametrize(
    "flags", [["--tokenizer", "t"], ["--chat_template=t"], ["-q", "fp8"], ["--hf-overrides.a=1"]]
)
def test_a_flag_that_changes_the_model_changes_it(flags):
    assert model_digest("vllm", "weights", flags) != PLAIN


def test_other_weights_another_engine_or_an_edited_template_change_it(tmp_path):
    assert PLAIN not in (model_digest("vllm", "new", []), model_digest("synthetic", "weights", []))
    template, digests = tmp_path / "template.jinja", set()
    for text in ("before", "after"):
        template.write_text(text)
        digests.add(model_digest("vllm", "weights", [f"--chat-template={template}"]))
    assert len(digests) == 2
