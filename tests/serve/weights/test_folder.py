"""Tests the listing of a folder on this machine."""

import pytest

from headrace_core.errors import BadInput
from serve.weights.fetch import open_source


def test_a_broken_link_matters_only_outside_what_tools_leave(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "wandb").mkdir()
    (tmp_path / "wandb/latest-run").symlink_to("removed")
    assert [file.path for file in open_source(str(tmp_path)).list_files()] == ["config.json"]
    (tmp_path / "model.safetensors").symlink_to("../blobs/removed")
    with pytest.raises(BadInput, match=r"model\.safetensors cannot be read"):
        open_source(str(tmp_path)).list_files()


def test_a_gguf_file_is_listed_with_its_other_parts_only(tmp_path):
    parts = ["a-00001-of-00002.gguf", "a-00002-of-00002.gguf"]
    for name in (*parts, "b.gguf", "notes.txt"):
        (tmp_path / name).write_text("x")
    assert sorted(file.path for file in open_source(f"{tmp_path}/{parts[0]}").list_files()) == parts
