"""Tests which files of a listing each engine gets."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace_core.errors import BadInput
from serve.weights.for_engine.select import select_model, select_mount
from serve.weights.for_engine.use import EngineUse
from serve.weights.selection import describe_left_out, select_files
from tests.serve.weights.for_engine.listings import (
    BIG,
    CONSOLIDATED,
    SHARDED,
    SHARDS,
    SINGLE,
    TEXT,
    as_source,
    index,
    select,
    selected,
)

ENGINES = pytest.mark.parametrize("engine", ["vllm", "transformers"])
ADAPTER = {"adapter_config.json": {"r": 8}, "adapter_model.safetensors": 1 << 20}
LEFTOVERS = """
    .git/lfs/objects/ab/cd/abcd .cache/huggingface/download/model.safetensors.metadata .DS_Store
    ._model.safetensors __MACOSX/._config.json model.safetensors.incomplete tokenizer.json.bak
    checkpoint-300/model.safetensors checkpoint-300/config.json
    global_step10/mp_rank_00_model_states.pt optimizer.pt
    optimizer.safetensors scheduler.pt rng_state_0.pth training_args.bin trainer_state.json
    runs/May01/events.out.tfevents.1 wandb/run/files/output.log last.ckpt train.parquet banner.png
    original/model.safetensors original/consolidated.00.pth metal/model.bin onnx/model.onnx
    pytorch_model.bin tf_model.h5 flax_model.msgpack model.nemo model-Q4_K_M.gguf model.tar.gz
    model.fp16.safetensors checkpoint-300_$folder$
""".split()  # noqa: SIM905
UNKNOWN = ["backup/model.safetensors", "eval/results.json", "train.jsonl", "notes.dat"]


def under(folder, contents):
    return {f"{folder}/{path}": content for path, content in contents.items()}


@ENGINES
@pytest.mark.parametrize("model", [SINGLE, SHARDED])
def test_what_tools_leave_beside_a_model_is_left_out(engine, model):
    extras = dict.fromkeys([*LEFTOVERS, *UNKNOWN], BIG)
    assert selected(model | extras, engine) == model.keys()
    assert selected(model | dict.fromkeys(LEFTOVERS, 10), engine) == model.keys()


@ENGINES
def test_names_that_could_not_be_files_do_no_harm_outside_the_model(engine):
    odd = {"logs//0": 5, "../up": 5, "1_Pooling": 0, "1_Pooling/config.json": 5}
    assert selected(SINGLE | odd, engine) == SINGLE.keys()
    with pytest.raises(BadInput, match="no safe file name"):
        select(SINGLE | odd, engine, include=("*",))


@ENGINES
def test_a_usual_model_is_taken_whole_and_so_keeps_its_place_in_the_cache(engine):
    usual = SHARDED | dict.fromkeys([".gitattributes", "README.md", "LICENSE", "merges.txt"], 900)
    assert select(usual, engine).files == select_files(*as_source(usual)[:2])


@ENGINES
def test_the_index_decides_among_shards(engine):
    stale = {f"model-0000{n}-of-00003.safetensors": BIG for n in (1, 2, 3)}
    selection = select(SHARDED | stale | {"old.safetensors": BIG}, engine)
    assert {file.path for file in selection.files} == SHARDED.keys()
    assert selection.weight_bytes == 2 * BIG


@pytest.mark.parametrize(
    ("use", "weights"),
    [
        (["vllm"], ["consolidated.safetensors"]),
        (["vllm", "--load_format", "mistral"], ["consolidated.safetensors"]),
        (["vllm", "--load-format=safetensors"], SHARDS),
        (["vllm", "--load-format=hf"], SHARDS),
        (["vllm", "--ignore-patterns", "original/*", "consolidated*"], SHARDS),
        (["vllm", "--ignore-patterns=*.safetensors"], ["pytorch_model.bin"]),
        (["vllm", "--ignore-patterns=*"], ["consolidated.safetensors"]),
        (["vllm", "--load-format=npcache"], ["pytorch_model.bin"]),
        (["vllm", "--load-format=dummy"], []),
        (["vllm", "--config=/mnt/models/vllm.yaml"], SHARDS),
        (["transformers"], SHARDS),
        (["transformers", "--load-format=mistral"], SHARDS),
    ],
)
def test_one_copy_is_taken_by_the_engine_and_its_flags(use, weights):
    copies = SHARDED | CONSOLIDATED | {"pytorch_model.bin": BIG, "vllm.yaml": "load-format: hf"}
    paths = selected(copies, *use)
    assert sorted(p for p in paths if p.endswith((".safetensors", ".bin"))) == weights
    assert paths >= {"config.json", "params.json", "tekken.json", "tokenizer.json"}


def test_gpt_oss_is_fetched_once_and_not_three_times():
    copies = {"metal/model.bin": 2 * BIG} | under("original", SINGLE | {"dtypes.json": 9})
    assert selected(SHARDED | copies) == SHARDED.keys()


def test_a_loader_whose_rules_are_unknown_gets_all_but_the_leftovers():
    files = TEXT | {"model.tensors": BIG, "ranks/0.data": BIG}
    assert (
        selected(files | {"optimizer.pt": BIG}, "vllm", "--load-format=tensorizer") == files.keys()
    )


@ENGINES
def test_the_further_parts_of_a_model_are_kept(engine):
    parts = ADAPTER | {
        "modules.json": [{"path": ""}, {"path": "1_Pooling"}, {"path": "./2_Dense"}],
        "1_Pooling/config.json": 200,
        "2_Dense/model.safetensors": BIG,
        "additional_chat_templates/tools.jinja": 900,
        "speech_tokenizer/vocab.json": BIG,
    }
    unused = {"2_Dense/pytorch_model.bin": BIG, "3_Dense/model.safetensors": BIG}
    assert selected(SHARDED | parts | unused, engine) == (SHARDED | parts).keys()


@pytest.mark.parametrize(
    ("architecture", "path"),
    [
        ("BgeM3EmbeddingModel", "sparse_linear.pt"),
        ("JinaEmbeddingsV5Model", "adapters/retrieval/adapter_model.safetensors"),
        ("KimiAudioForConditionalGeneration", "whisper-large-v3/model.safetensors"),
    ],
)
def test_vllm_gets_the_weights_that_it_loads_from_outside_the_index(architecture, path):
    model = SHARDED | {"config.json": {"architectures": [architecture]}, path: BIG}
    assert selected(model) == model.keys()


def test_every_vocabulary_file_that_transformers_names_is_kept_at_any_size():
    models = Path(find_spec("transformers").origin).parent / "models"
    source = "".join(path.read_text() for path in models.glob("*/tokenization_*.py"))
    tables = "".join(re.findall(r"VOCAB_FILES_NAMES = \{[^}]*\}", source))
    names = set(re.findall(r': "([\w.-]+\.\w+)"', tables)) - {"tokenizer_config.json"}
    assert len(names) > 15
    assert selected(SINGLE | dict.fromkeys(names, BIG), "transformers") >= names


@ENGINES
def test_a_model_s_own_code_gets_what_it_might_open(engine):
    own = {"modeling_x.py": 900, "vision/tower.safetensors": BIG, "projector.pt": BIG}
    model = SHARDED | own | dict.fromkeys(LEFTOVERS, BIG)
    assert selected(model, engine, "--trust-remote-code") == (SHARDED | own).keys()
    assert selected(model, engine) == {*SHARDED, "modeling_x.py"}


def test_what_flags_and_variables_name_is_fetched():
    named = {
        "templates/my chat.jinja": 900,
        "encodings/o200k_base.tiktoken": BIG,
        **under("checkpoint-200", ADAPTER),
        **under("draft", SINGLE),
    }
    others = [
        "templates/other.jinja",
        "checkpoint-200/optimizer.pt",
        "checkpoint-2000/x",
        "draft2/x",
    ]
    flags = [
        "--chat-template=/mnt/models/templates/my chat.jinja",
        *("--lora-modules", "tuned=/mnt/models/checkpoint-200/"),
        '--speculative-config={"model": "/mnt/models/draft", "num_speculative_tokens": 3}',
        "--download-dir=/mnt/models",
        "--tokenizer=/mnt/models-1/draft2",
    ]
    model = SHARDED | named | dict.fromkeys(others, BIG)
    paths = selected(model, "vllm", *flags, variables=("/mnt/models/encodings",))
    assert paths == (SHARDED | named).keys()


@ENGINES
def test_of_several_models_only_the_named_one_is_fetched(engine):
    run = SINGLE | under("checkpoint-100", SINGLE) | under("checkpoint-200", SINGLE)
    selection = select(
        run | {"checkpoint-200/optimizer.pt": BIG}, engine, model_path="checkpoint-200"
    )
    assert {file.path for file in selection.files} == under("checkpoint-200", SINGLE).keys()
    assert (selection.model_path, selection.weight_bytes) == ("checkpoint-200", BIG)


def test_a_pattern_asks_for_what_would_be_left_out():
    extras = {"optimizer.pt": BIG, "eval/a/b.json": 5, "eval2/c": 5, "pytorch_model.bin": BIG}
    assert selected(SINGLE | extras, include=("*.pt", "eval/")) == {
        *SINGLE,
        "optimizer.pt",
        "eval/a/b.json",
    }
    assert selected(SINGLE | extras, include=("*",)) == (SINGLE | extras).keys()


def test_an_adapter_loses_its_leftovers_and_another_mount_nothing():
    def mounted(contents):
        return {file.path for file in select_mount(*as_source(contents), EngineUse("vllm"))}

    checkpoint = under("checkpoint-100", ADAPTER | {"optimizer.pt": BIG})
    assert mounted(ADAPTER | checkpoint) == ADAPTER.keys()
    assert mounted(checkpoint) == checkpoint.keys()


def test_a_gguf_file_is_the_model_if_it_is_named_or_alone():
    both = {"a-Q4.gguf": BIG, "q8/a-Q8.gguf": 2 * BIG, "README.md": 5}
    selection = select(both, model_path="q8/a-Q8.gguf")
    assert [file.path for file in selection.files] == [selection.model_path] == ["q8/a-Q8.gguf"]
    assert selection.weight_bytes == 2 * BIG
    assert select({"a.gguf": BIG}, "transformers").model_path == "a.gguf"
    assert select(SINGLE | {"a.gguf": BIG}).model_path == ""
    assert selected(SINGLE | {"a.gguf": BIG}, "vllm", "--quantization=gguf") == {*TEXT, "a.gguf"}


def test_vllm_gets_every_part_of_a_gguf_model():
    parts = dict.fromkeys(
        ["a-00001-of-00002.gguf", "a-00002-of-00002.gguf", "mmproj-F16.gguf"], BIG
    )
    assert selected(parts) == parts.keys()
    selection = select(parts | {"b.gguf": BIG}, model_path="a-00002-of-00002.gguf")
    assert (selection.model_path, len(selection.files)) == ("a-00001-of-00002.gguf", 3)


def test_the_largest_of_what_was_left_out_is_named():
    listing, _, _ = as_source({"a/1": BIG, "a/2": BIG, "b": BIG} | dict.fromkeys("cdefg", 1))
    assert describe_left_out(listing) == "8 files, 3.0 GiB: a/, b, c, d, e and 2 more"


_FILES = SHARDED | SINGLE | CONSOLIDATED | ADAPTER | dict.fromkeys([*LEFTOVERS, *UNKNOWN], BIG)
_JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["", "..", *SHARDS]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(["weight_map", "path", "transformers_weights"]), inner)
    ),
    max_leaves=4,
).filter(lambda value: not isinstance(value, int))


@given(
    st.sets(st.sampled_from(sorted(_FILES)), max_size=12),
    st.dictionaries(
        st.sampled_from(["config.json", "modules.json", "model.safetensors.index.json"]),
        _JSON | st.just(index(*SHARDS)),
    ),
    st.sampled_from(["vllm", "transformers"]),
)
def test_any_listing_is_refused_or_chosen_from_so_that_the_choice_can_be_made_again(
    absent, texts, engine
):
    """The second choice is that of a start from the cache, while the store is away."""
    contents = {path: c for path, c in (_FILES | texts).items() if path not in absent}
    contents["checkpoint-300/config.json"] = {}
    listing, name, read = as_source(contents)
    try:
        selection = select_model(listing, name, read, EngineUse(engine))
    except BadInput:
        return
    cached = dict.fromkeys(selection.files)

    def read_cached(file):
        assert file in cached
        return read(file)

    assert select_model(listing, name, read_cached, EngineUse(engine)) == selection
    assert select_model(selection.files, name, read_cached, EngineUse(engine)) == selection


def test_an_archive_s_only_folder_is_the_model():
    contents = under("llama", SINGLE) | {"__MACOSX/._llama": 9}
    selection = select_model(*as_source(contents, "gs://b/m.zip"), EngineUse("vllm"))
    assert selection.model_path == "llama"
