"""Tests that the mistakes which a listing shows are named, each with its fix."""

import pytest

from headrace_core.errors import BadInput
from tests.serve.weights.for_engine.listings import (
    BIG,
    CONSOLIDATED,
    POINTER,
    SHARDED,
    SHARDS,
    SINGLE,
    TEXT,
    index,
    select,
)

INDEX = "model.safetensors.index.json"


def without(contents, *paths):
    return {path: content for path, content in contents.items() if path not in paths}


@pytest.mark.parametrize("engine", ["vllm", "transformers"])
@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (SINGLE | {"model.safetensors": POINTER}, "^model.safetensors is a git-lfs .*git lfs pull"),
        (SHARDED | {SHARDS[1]: POINTER}, f"^{SHARDS[1]} is a git-lfs pointer"),
        (SINGLE | {"tokenizer.json": POINTER}, "^tokenizer.json is a git-lfs pointer"),
        (without(SINGLE, "tokenizer.json") | {"tokenizer.model": POINTER}, "^tokenizer.model is a"),
        ({"a.gguf": POINTER}, "^a.gguf is a git-lfs pointer"),
        (SHARDED | {INDEX: POINTER}, "is not JSON with a weight_map; copy it again"),
        (SINGLE | {"model.safetensors": 0}, "is empty; copy it again"),
        (without(SHARDED, SHARDS[1]), f"lacks 1 of the 2 files .* {SHARDS[1]}; copy the rest"),
        (SHARDED | {INDEX: index("../x.safetensors")}, "lacks 1 of the 1 files"),
        (SHARDED | {INDEX: index(*SHARDS, prefix="_orig_mod.")}, "save model._orig_mod instead"),
        (TEXT | {"model.safetensors.part": BIG}, "unfinished download"),
        (TEXT | {"model.safetensors.dvc": 99}, "dvc pull"),
        (TEXT | {"model.onnx": BIG}, "convert it to safetensors"),
        ({"model.tar.gz": BIG}, "is an archive; unpack it"),
        ({"adapter_config.json": 9, "adapter_model.safetensors": BIG}, "LoRA .* --lora-modules"),
        (
            {f"checkpoint-{n}/{path}": c for n in (900, 1000) for path, c in SINGLE.items()},
            "did you mean its folder checkpoint-1000/",
        ),
        ({"a/config.json": 9, "b/b.gguf": BIG}, "did you mean its folder a/"),
        ({"a.gguf": BIG, "b.gguf": BIG}, r"2 GGUF models \(a.gguf, b.gguf\).*=/mnt/models/a.gguf"),
        ({"a-00001-of-00002.gguf": BIG}, "1 of 2 shards, and lacks a-00002-of-00002.gguf"),
    ],
)
def test_a_mistake_is_named_with_its_fix(engine, contents, message):
    with pytest.raises(BadInput, match=message):
        select(contents, engine)


@pytest.mark.parametrize(
    ("contents", "use", "message"),
    [
        (SINGLE | {INDEX: index(*SHARDS)}, ["vllm"], "remove the index"),
        (without(SHARDED, INDEX, SHARDS[0]), ["vllm"], f"lacks {SHARDS[0]}"),
        (SINGLE, ["vllm", "--load-format=mistral"], "no consolidated.* remove --load-format"),
        (without(SHARDED, INDEX), ["transformers"], f"has shards but no {INDEX}"),
        (CONSOLIDATED, ["transformers"], "Mistral's own format only; use the vllm engine"),
        (TEXT | {"tuned.safetensors": BIG}, ["transformers"], "no model.safetensors .*rename"),
        (dict.fromkeys(["a-1-of-2.gguf", "a-2-of-2.gguf"], BIG), ["transformers"], "--merge"),
    ],
)
def test_what_only_one_engine_cannot_load_is_named_for_it(contents, use, message):
    with pytest.raises(BadInput, match=message):
        select(contents, *use)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("tiny-Q4_K.gguf", r"nothing at tiny-Q4_K.gguf; did you mean tiny-Q4_K_M.gguf\?"),
        ("zzz", "nothing at zzz; check --model"),
        ("model.safetensors", "is a file; name its folder"),
    ],
)
def test_a_wrong_path_in_the_model_flag_is_named(path, message):
    with pytest.raises(BadInput, match=message):
        select(SINGLE | {"tiny-Q4_K_M.gguf": BIG}, model_path=path)


@pytest.mark.parametrize(
    ("files", "use", "is_missing"),
    [
        ({}, ["transformers"], True),
        ({}, ["transformers", "--tokenizer=org/base"], True),
        ({"tokenizer_config.json": {"tokenizer_class": "LlamaTokenizer"}}, ["vllm"], True),
        ({}, ["vllm", "--tokenizer=org/base"], False),
        ({}, ["vllm", "--skip-tokenizer-init"], False),
        ({"tokenizer_config.json": {"tokenizer_class": "ByT5Tokenizer"}}, ["vllm"], False),
        ({"tokenizer_config.json": {"auto_map": {}}}, ["vllm"], False),
        ({"vocab.txt": BIG}, ["transformers"], False),
        ({"spiece.model": BIG}, ["transformers"], False),
    ],
)
def test_a_missing_tokenizer_is_named_unless_none_is_needed(files, use, is_missing):
    message = select(without(SINGLE, "tokenizer.json") | files, *use).missing_tokenizer
    assert ("has no tokenizer files; copy tokenizer.json" in message) == is_missing


@pytest.mark.parametrize("engine", ["vllm", "transformers"])
def test_a_pointer_or_a_stale_index_that_is_never_opened_is_no_mistake(engine):
    pointers = dict.fromkeys(["tokenizer.model", "pytorch_model.bin", "demo.pt"], POINTER)
    assert (
        select(SINGLE | pointers | {"x.py": 9}, engine, "--trust-remote-code").weight_bytes == BIG
    )
    stale = {"pytorch_model.bin": BIG, "pytorch_model.bin.index.json": index("gone.bin")}
    assert select(TEXT | stale, engine).weight_bytes == BIG
