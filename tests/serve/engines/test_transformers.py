"""The batching loop over real networks, against transformers' own `generate`."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from headrace_core.errors import HeadraceError
from serve.api.errors import ApiError
from serve.engines.native.batcher import Batcher
from serve.engines.native.metrics import TokenMetrics
from serve.engines.native.sequence import Sampling, Sequence
from serve.engines.transformers.halves import halvable_layers, halve
from serve.engines.transformers.load import Options, load_model
from serve.engines.transformers.sample import sample
from tests.testbed.models import save_tiny
from tests.testbed.product import replica

pytestmark = pytest.mark.heavy
PROMPTS = [
    "The capital of France is",
    "A",
    "Water runs down the headrace and turns the wheel. " * 15 + "Then",
    "def fibonacci(n):\n",
    "Übersetze ins Japanische: 水車",
]
OPTIONS = Options(dtype="float32", device="cpu")


@pytest.mark.parametrize("trusted", [False, True])
def test_a_model_s_own_code_runs_only_when_asked_for(tmp_path, trusted):
    folder = save_tiny(tmp_path / "model", auto_map={"AutoModelForCausalLM": "own.Own"})
    (folder / "own.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "from transformers import LlamaForCausalLM as Own\n"
    )
    flags = ["--engine=transformers", "--", *["--trust-remote-code"] * trusted]
    with replica(folder, *flags, env={"HF_MODULES_CACHE": str(tmp_path / "code")}):
        assert (tmp_path / "ran").exists() == trusted


@asynccontextmanager
async def batching(model):
    """Yields a function from a prompt to its tokens, and the number of sequences in each step."""
    sizes, step = [], model.step
    model.step = lambda work: sizes.append(len(work)) or step(work)

    async def generate(prompt, count, after_steps=0, seed="", salt="", **settings):
        while len(sizes) < after_steps:
            await asyncio.sleep(0.001)
        sampling = Sampling(count, end_tokens=model.end_tokens, **{"temperature": 0, **settings})
        sequence = Sequence(list(prompt), len(prompt), sampling, seed, salt)
        with batcher.generating([sequence]) as pieces:
            while not isinstance(piece := await pieces.get(), ApiError):
                if piece.finish_reason:
                    return sequence.tokens[len(prompt) :]
            raise piece

    with ThreadPoolExecutor(1) as thread:
        batcher = Batcher(model, thread, TokenMetrics())
        loop = asyncio.create_task(batcher.run())
        yield generate, sizes
        loop.cancel()


def reference(folder, prompts, counts, **settings):
    network = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    return [
        network.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False, **settings)[
            0, len(prompt) :
        ].tolist()
        for prompt, count in zip(prompts, counts, strict=True)
    ]


async def assert_equals_generate(folder):
    model = load_model(folder, OPTIONS)
    model.speed_up()
    prompts, counts = [model.encode(text) for text in PROMPTS], [30, 12, 20, 25, 16]
    expected = reference(folder, prompts, counts)
    async with batching(model) as (generate, sizes):
        assert [await generate(*case) for case in zip(prompts, counts, strict=True)] == expected
        sizes.clear()
        noisy = generate(prompts[0], 30, temperature=1.5, top_p=0.9, frequency_penalty=1)
        staggered = map(generate, prompts, counts, range(0, 10, 2))
        assert (await asyncio.gather(noisy, *staggered))[1:] == expected
        assert max(sizes) >= 4, "they share forward passes"


async def test_the_real_model_equals_generate_alone_and_in_a_mixed_batch(real_model):
    await assert_equals_generate(real_model)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama", {}),
        ("qwen3", {}),
        ("mistral", {"sliding_window": 24}),
        ("gemma2", {"sliding_window": 24, "attn_logit_softcapping": 2.0}),
        ("gpt2", {}),
    ],
)
async def test_other_architectures_equal_generate(tmp_path, architecture, settings):
    await assert_equals_generate(save_tiny(tmp_path, architecture, **settings))


@pytest.mark.parametrize(
    ("stored", "scale"), [("bfloat16", 1), ("float32", 1), ("bfloat16", 2**20)]
)
def test_halved_weights_give_the_products_of_float32(stored, scale):
    torch.manual_seed(0)
    layer, inputs = (
        torch.nn.Linear(64, 48).to(getattr(torch, stored)).float(),
        torch.randn(1, 5, 64),
    )
    layer.weight.data *= scale
    expected = layer(inputs)
    halve(layers := halvable_layers(layer))
    assert ("forward" in vars(layer)) == (bool(layers) and (stored, scale) == ("bfloat16", 1))
    assert (layer(inputs) - expected).norm() < 1e-6 * expected.norm()


async def test_requests_that_outgrow_memory_take_turns_and_lose_nothing(tiny_model):
    model = load_model(tiny_model, OPTIONS)
    model.limits = replace(model.limits, memory_tokens=90)
    prompts = [model.encode(f"prompt number {n}") for n in range(4)]
    async with batching(model) as (generate, _):
        answers = await asyncio.gather(*(generate(prompt, 50) for prompt in prompts))
    assert answers == reference(tiny_model, prompts, [50] * 4)


@pytest.mark.parametrize(("salt", "shared"), [("", True), ("another's", False)])
async def test_a_common_start_is_computed_once_for_each_salt(tiny_model, salt, shared):
    model = load_model(tiny_model, OPTIONS)
    start = model.encode("You are a miller. " * 4)
    prompts = [start + model.encode(end) for end in ("Why?", "How so?", "")]
    computed, step = [], model.step
    model.step = lambda work: computed.extend(item.length for item in work) or step(work)
    async with batching(model) as (generate, _):
        later = (generate(prompts[n], 9, after_steps=2, salt=salt * n) for n in (1, 2))
        answers = await asyncio.gather(generate(prompts[0], 300), *later)
    assert answers == reference(tiny_model, prompts, [300, 9, 9])
    skipped = sum(len(p) + len(a) - 1 for p, a in zip(prompts, answers, strict=True)) - sum(
        computed
    )
    assert skipped == (2 * len(start) - 1 if shared else 0)


async def test_a_request_that_breaks_the_forward_pass_fails_alone(tiny_model):
    model = load_model(tiny_model, OPTIONS)
    prompt = model.encode("a good prompt")
    async with batching(model) as (generate, _):
        bad = generate([10**6], 5, after_steps=3)  # a token that has no embedding
        good, failure = await asyncio.gather(generate(prompt, 200), bad, return_exceptions=True)
    assert [good] == reference(tiny_model, [prompt], [200])
    assert failure.status == 500


async def test_a_seed_gives_the_same_answer_whoever_shares_the_batch(tiny_model):
    model = load_model(tiny_model, OPTIONS)
    prompt = model.encode("hello")
    async with batching(model) as (generate, _):
        alone = await generate(prompt, 20, seed="1", temperature=1)
        same, other = await asyncio.gather(
            *(generate(prompt, 20, seed=s, temperature=1) for s in "12")
        )
    assert same == alone != other


async def test_the_repetition_penalty_equals_generate_s(tiny_model):
    model = load_model(tiny_model, OPTIONS)
    prompt = model.encode("hello there")
    async with batching(model) as (generate, _):
        answer = await generate(prompt, 60, repetition_penalty=1.7)
        assert answer != await generate(prompt, 60)
    assert [answer] == reference(tiny_model, [prompt], [60], repetition_penalty=1.7)


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({}, [0.1, 0.5, 0.25, 0.15]),
        ({"temperature": 0.5}, [0.029, 0.725, 0.181, 0.065]),
        ({"top_k": 2}, [0, 2 / 3, 1 / 3, 0]),
        ({"top_p": 0.8}, [0, 0.556, 0.278, 0.167]),
        ({"top_k": 3, "top_p": 0.8}, [0, 2 / 3, 1 / 3, 0]),
        ({"min_p": 0.4}, [0, 2 / 3, 1 / 3, 0]),
        ({"logit_bias": {1: -100}}, [0.2, 0, 0.5, 0.3]),
        ({"min_tokens": 5, "end_tokens": frozenset({1})}, [0.2, 0, 0.5, 0.3]),
        ({"presence_penalty": 0.693}, [0.133, 1 / 3, 1 / 3, 0.2]),
        ({"frequency_penalty": 0.693}, [0.16, 0.2, 0.4, 0.24]),
    ],
)
def test_tokens_are_drawn_in_the_right_shares(settings, shares):
    logits = torch.tensor([0.1, 0.5, 0.25, 0.15]).log()
    sampling = Sampling(9, **settings)
    drawn = Counter(
        sample(logits, Sequence([2, 1, 1], 1, sampling, str(n))).id for n in range(2000)
    )
    assert [drawn[token] / 2000 for token in range(4)] == pytest.approx(shares, abs=0.03)
    assert all(drawn[token] == 0 for token in range(4) if not shares[token])


def test_weights_that_lack_a_tensor_are_refused(tmp_path):
    tensors = load_file(save_tiny(tmp_path) / "model.safetensors")
    tensors = {name: t.clone() for name, t in tensors.items() if name != "model.norm.weight"}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(HeadraceError, match=r"lack model\.norm\.weight"):
        load_model(tmp_path, OPTIONS)


def test_an_architecture_that_cannot_be_packed_is_refused_not_garbled(tmp_path):
    with pytest.raises(HeadraceError, match="use the vllm engine"):
        load_model(save_tiny(tmp_path, "bloom"), OPTIONS)


def test_a_gpu_that_is_asked_for_is_never_replaced_by_the_cpu(tiny_model):
    with pytest.raises(HeadraceError, match="does not fall back"):
        load_model(tiny_model, Options(device="cuda"))
