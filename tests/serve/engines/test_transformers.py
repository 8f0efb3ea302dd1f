"""Tests the batching loop on real networks, against transformers' own `generate`."""

import asyncio
import time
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
from serve.engines.native.batcher import Batcher, TokenMetrics
from serve.engines.native.schedule import SamplingParams, Sequence
from serve.engines.timings import TimingLog
from serve.engines.transformers.load import ModelOptions, load_model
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
OPTIONS = ModelOptions(dtype="float32", device="cpu")


@pytest.mark.parametrize("trusted", [False, True])
def test_remote_code_runs_only_when_it_is_trusted(tmp_path, trusted):
    folder = save_tiny(tmp_path / "model", auto_map={"AutoModelForCausalLM": "own.Own"})
    (folder / "own.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "from transformers import LlamaForCausalLM as Own\n"
    )
    flags = ["--engine=transformers"]
    if trusted:
        flags += ["--", "--trust-remote-code"]
    with replica(folder, *flags, env={"HF_MODULES_CACHE": str(tmp_path / "code")}):
        assert (tmp_path / "ran").exists() == trusted


def record_steps(model):
    """Returns a list that gains, for each step, the number of tokens of each sequence in it."""
    steps, real_step = [], model.step

    def step(batch):
        steps.append([item.num_tokens for item in batch])
        return real_step(batch)

    model.step = step
    return steps


@asynccontextmanager
async def batching(model):
    """Runs the batching loop. Yields a function that generates tokens, and the steps so far."""
    steps = record_steps(model)

    async def generate(prompt, max_tokens, after_steps=0, seed="", salt="", **settings):
        deadline_s = time.monotonic() + 180
        while len(steps) < after_steps:
            assert time.monotonic() < deadline_s, f"the loop never reached step {after_steps}"
            await asyncio.sleep(0.001)
        settings = {"temperature": 0, "stop_token_ids": model.stop_token_ids} | settings
        sampling = SamplingParams(max_tokens, **settings)
        sequence = Sequence(list(prompt), len(prompt), sampling, seed=seed, cache_salt=salt)
        with batcher.generate([sequence]) as outputs:
            while True:
                output = await outputs.get()
                if isinstance(output, ApiError):
                    raise output
                if output.finish_reason:
                    return sequence.output_tokens

    with ThreadPoolExecutor(1) as executor:
        batcher = Batcher(model, executor, TokenMetrics(), TimingLog())
        task = asyncio.create_task(batcher.run())
        yield generate, steps
        task.cancel()


def reference(folder, prompts, counts, **settings):
    """Returns the greedy output of transformers' own `generate` for each prompt."""
    network = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )
    outputs = []
    for prompt, count in zip(prompts, counts, strict=True):
        tokens = network.generate(
            torch.tensor([prompt]), max_new_tokens=count, do_sample=False, **settings
        )
        outputs.append(tokens[0, len(prompt) :].tolist())
    return outputs


async def assert_equals_generate(folder):
    model = load_model(folder, OPTIONS)
    prompts, counts = [model.encode(text) for text in PROMPTS], [30, 12, 20, 25, 16]
    expected = reference(folder, prompts, counts)
    async with batching(model) as (generate, steps):
        assert [await generate(*case) for case in zip(prompts, counts, strict=True)] == expected
        steps.clear()
        noisy = generate(prompts[0], 30, temperature=1.5, top_p=0.9, frequency_penalty=1)
        staggered = map(generate, prompts, counts, range(0, 10, 2))
        assert (await asyncio.gather(noisy, *staggered))[1:] == expected
        assert max(map(len, steps)) >= 4, "they share forward passes"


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


async def test_requests_that_outgrow_the_kv_cache_are_preempted_and_lose_nothing(tiny_model):
    model = load_model(tiny_model, OPTIONS)
    model.limits = replace(model.limits, kv_cache_tokens=90)
    prompts = [model.encode(f"prompt number {n}") for n in range(4)]
    async with batching(model) as (generate, _):
        answers = await asyncio.gather(*(generate(prompt, 50) for prompt in prompts))
    assert answers == reference(tiny_model, prompts, [50] * 4)


@pytest.mark.parametrize(("salts", "reused"), [(["", ""], True), (["b", "c"], False)])
async def test_a_shared_prefix_is_prefilled_once_for_each_salt(tiny_model, salts, reused):
    model = load_model(tiny_model, OPTIONS)
    prefix = model.encode("You are a miller. " * 4)
    prompts = [prefix + model.encode(suffix) for suffix in ("Why?", "How so?", "")]
    async with batching(model) as (generate, steps):
        later = [
            generate(prompt, 9, after_steps=2, salt=salt)
            for prompt, salt in zip(prompts[1:], salts, strict=True)
        ]
        answers = await asyncio.gather(generate(prompts[0], 300), *later)
    assert answers == reference(tiny_model, prompts, [300, 9, 9])
    # The last token of an answer never goes through the model.
    tokens_without_reuse = sum(len(p) + len(a) - 1 for p, a in zip(prompts, answers, strict=True))
    skipped_tokens = tokens_without_reuse - sum(map(sum, steps))
    assert skipped_tokens == (2 * len(prefix) - 1 if reused else 0)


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
    assert same == alone
    assert other != alone


async def test_the_repetition_penalty_equals_that_of_generate(tiny_model):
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
        ({"min_tokens": 5, "stop_token_ids": frozenset({1})}, [0.2, 0, 0.5, 0.3]),
        ({"presence_penalty": 0.693}, [0.133, 1 / 3, 1 / 3, 0.2]),
        ({"frequency_penalty": 0.693}, [0.16, 0.2, 0.4, 0.24]),
    ],
)
def test_tokens_are_sampled_in_the_right_shares(settings, shares):
    logits = torch.tensor([0.1, 0.5, 0.25, 0.15]).log()
    sampling = SamplingParams(9, **settings)
    counts = Counter(
        sample(logits, Sequence([2, 1, 1], 1, sampling, str(n))).id for n in range(2000)
    )
    assert [counts[token] / 2000 for token in range(4)] == pytest.approx(shares, abs=0.03)
    assert all(counts[token] == 0 for token in range(4) if not shares[token])


def test_weights_that_lack_a_tensor_are_refused(tmp_path):
    tensors = load_file(save_tiny(tmp_path) / "model.safetensors")
    tensors = {name: t.clone() for name, t in tensors.items() if name != "model.norm.weight"}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(HeadraceError, match=r"lack model\.norm\.weight"):
        load_model(tmp_path, OPTIONS)


@pytest.mark.parametrize("prefix", ["_orig_mod", "module"])
def test_weights_that_were_saved_with_their_wrapper_are_refused_with_the_fix(tmp_path, prefix):
    tensors = load_file(save_tiny(tmp_path) / "model.safetensors")
    wrapped = {f"{prefix}.{name}": tensor.clone() for name, tensor in tensors.items()}
    save_file(wrapped, tmp_path / "model.safetensors")
    with pytest.raises(HeadraceError, match=f"save model.{prefix} instead"):
        load_model(tmp_path, OPTIONS)


def test_an_architecture_that_cannot_be_packed_is_refused_not_garbled(tmp_path):
    with pytest.raises(HeadraceError, match="use the vllm engine"):
        load_model(save_tiny(tmp_path, "bloom"), OPTIONS)


def test_a_gpu_that_is_asked_for_is_never_replaced_by_the_cpu(tiny_model):
    with pytest.raises(HeadraceError, match="does not fall back"):
        load_model(tiny_model, ModelOptions(device="cuda"))
