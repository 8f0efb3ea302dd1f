"""Tests embeddings against each text's own forward pass, pooled by hand."""

import json

import openai
import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import normalize
from transformers import AutoModel

from headrace_core.errors import HeadraceError
from serve.engines.transformers.load import ModelOptions, load_embedding_model
from serve.engines.transformers.task import choose_task
from tests.testbed.models import byte_tokenizer, save_encoder, save_tiny
from tests.testbed.product import metric, replica

pytestmark = pytest.mark.heavy
TEXTS = ["Water runs down the race.", "a", "水車", "wheel " * 10]
PROMPTS = [byte_tokenizer().encode(text) for text in TEXTS]
MEAN = {"Pooling": {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}}
OPTIONS = ModelOptions(device="cpu")


@torch.no_grad()
def reference(folder, pool):
    network = AutoModel.from_pretrained(folder, attn_implementation="eager")
    return torch.stack([pool(network(torch.tensor([p])).last_hidden_state[0]) for p in PROMPTS])


def assert_close(vectors, expected):
    torch.testing.assert_close(torch.tensor(vectors), expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    modules = MEAN | {"Normalize": {}}
    folder = save_encoder(tmp_path_factory.mktemp("bert"), "bert", modules, is_matryoshka=True)
    with replica(folder, "--engine=transformers", "--", "--max-num-batched-tokens=64") as server:
        server.means = reference(folder, lambda states: states.mean(0))
        yield server


def embed(server, **fields):
    return server.openai.embeddings.create(model="demo", **fields)


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({"input": TEXTS}, 4),  # the client asks for base64
        ({"input": PROMPTS, "encoding_format": "float"}, 4),
        ({"input": TEXTS[0]}, 1),
        ({"input": PROMPTS[0], "dimensions": 8}, 1),
    ],
)
def test_every_form_of_input_gives_the_reference(server, fields, count):
    before = metric(server.url, "headrace_replica_prompt_tokens_total")
    answer = embed(server, **fields)
    expected = normalize(server.means[:count, : fields.get("dimensions")])
    assert_close([item.embedding for item in answer.data], expected)
    assert [item.index for item in answer.data] == list(range(count))
    tokens = sum(map(len, PROMPTS[:count]))
    assert (answer.usage.prompt_tokens, answer.usage.total_tokens) == (tokens, tokens)
    assert metric(server.url, "headrace_replica_prompt_tokens_total") == before + tokens


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"input": ["a" * 64, "a" * 65]}, "64 tokens, and input 1"),
        ({"input": ""}, "empty"),
        ({"input": [258]}, "vocabulary"),
        ({"input": ["a"] * 2049}, "2048"),
        ({"input": "a", "dimensions": 33}, "from 1 to 32"),
        ({"input": "a", "extra_body": {"truncate_prompt_tokens": 1}}, "vllm engine"),
    ],
)
def test_bad_input_is_a_400_that_names_the_cause(server, fields, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        embed(server, **fields)


def test_an_embedding_model_tokenizes_but_does_not_generate(server):
    assert server.http.post("/tokenize", json={"prompt": TEXTS[0]}).json()["tokens"] == PROMPTS[0]
    assert server.http.get("/engine/health").is_success
    with pytest.raises(openai.BadRequestError, match="/v1/embeddings"):
        server.openai.completions.create(model="demo", prompt="a")


def test_without_a_config_a_decoder_gives_its_last_token_and_an_encoder_its_first(tmp_path):
    decoder, encoder = save_tiny(tmp_path / "a", "qwen3"), save_encoder(tmp_path / "b", "roberta")
    for folder, position, context_tokens in (decoder, -1, 1024), (encoder, 0, 62):
        model = load_embedding_model(folder, OPTIONS)
        expected = reference(folder, lambda states, position=position: states[position])
        assert_close(model.embed(PROMPTS, None), normalize(expected))
        assert (model.context_tokens, model.matryoshka_dimensions) == (context_tokens, ())
        assert model.embed([[5] * context_tokens], None)


def test_sentence_transformers_files_set_the_projection_the_length_and_the_case(tmp_path):
    dense = {"in_features": 32, "out_features": 5, "activation_function": "torch.nn.Tanh"}
    save_encoder(tmp_path, modules={"Pooling": {"pooling_mode": "cls"}, "Dense": dense})
    weight, bias = torch.randn(5, 32) / 9, torch.randn(5)
    save_file({"linear.weight": weight, "linear.bias": bias}, tmp_path / "Dense/model.safetensors")
    config = {"max_seq_length": 61, "do_lower_case": True}
    (tmp_path / "sentence_bert_config.json").write_text(json.dumps(config))
    model = load_embedding_model(tmp_path, OPTIONS)
    expected = reference(tmp_path, lambda states: torch.tanh(weight @ states[0] + bias))
    assert_close(model.embed(PROMPTS, None), expected)
    assert (model.context_tokens, model.encode("A")) == (61, PROMPTS[1])


def test_a_pooling_mode_that_is_not_implemented_is_refused(tmp_path):
    save_encoder(tmp_path, modules={"Pooling": {"pooling_mode_max_tokens": True}})
    with pytest.raises(HeadraceError, match="is max, and must be"):
        load_embedding_model(tmp_path, OPTIONS)


@pytest.mark.parametrize(
    ("architecture", "has_pooling", "flags", "task"),
    [
        ("LlamaForCausalLM", False, [], "generate"),
        ("GPT2LMHeadModel", False, [], "generate"),
        ("BertModel", False, [], "embed"),
        ("Qwen3ForCausalLM", True, [], "embed"),
        ("Qwen3ForCausalLM", True, ["--runner=generate"], "generate"),
        ("LlamaForCausalLM", False, ["--task=embed"], "embed"),
        ("LlamaForCausalLM", False, ["--runner", "pooling"], "embed"),
        ("LlamaForCausalLM", False, ["--convert=embed"], "embed"),
        ("LlamaForCausalLM", False, ["--task=score"], None),
        ("BertForSequenceClassification", False, ["--runner=pooling"], None),
    ],
)
def test_the_task_is_chosen_as_vllm_chooses_it(tmp_path, architecture, has_pooling, flags, task):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [architecture]}))
    if has_pooling:
        modules = [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
        (tmp_path / "modules.json").write_text(json.dumps(modules))
    if task:
        assert choose_task(tmp_path, flags) == task
    else:
        with pytest.raises(HeadraceError, match="use the vllm engine"):
            choose_task(tmp_path, flags)
