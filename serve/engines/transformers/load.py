"""Loads a model for embeddings, or for generation with a KV cache sized to memory.

The model's `folder` may be a GGUF file, whose weights are dequantized as they are loaded.
"""

import warnings
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AttentionInterface,
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    GgufConfig,
    LlamaConfig,
    LlamaForCausalLM,
)
from transformers.utils import logging as transformers_logging

from headrace_core.errors import BadInput, HeadraceError
from headrace_core.units import format_bytes
from serve.engines.native.schedule import (
    SamplingParams,
    ScheduledSequence,
    SchedulerLimits,
    Sequence,
)
from serve.engines.transformers import attention
from serve.engines.transformers.embedding import TorchEmbeddingModel, max_input_tokens
from serve.engines.transformers.model import TorchModel, forward
from serve.memory import free_memory_bytes

AttentionInterface.register(attention.IMPLEMENTATION_NAME, attention.packed_attention)
transformers_logging.disable_progress_bar()

_RUNTIME_BYTES = 500 << 20  # torch and transformers themselves
# The share of the memory that the weights leave. The remainder is for activations, and for the
# tokens that a KV cache allocates ahead.
_KV_CACHE_SHARE = 0.5
_MIN_CONTEXT_TOKENS = 256
_CPU_PREFILL_BUDGET_TOKENS = 128
_GPU_PREFILL_BUDGET_TOKENS = 2048
_EMBEDDING_BUDGET_TOKENS = 2048
_SUPPORTED_LAYER_TYPES = {"full_attention", "sliding_attention"}
# What a wrapper of a model puts before its tensors' names, if the wrapper is saved.
_WRAPPER_PREFIXES = {"_orig_mod": "torch.compile", "module": "DistributedDataParallel"}
_FLOAT32_BYTES_PER_GGUF_BYTE = 8  # at four bits for each weight


@dataclass(frozen=True)
class ModelOptions:
    """The engine's parsed flags. Where one is None, `load_model` chooses."""

    dtype: str = "auto"
    device: str = "auto"
    max_sequences: int = 32
    context_tokens: int | None = None
    prefill_budget_tokens: int | None = None
    memory_limit_bytes: int | None = None
    chat_template: str | None = None  # the template itself, or its file
    trust_remote_code: bool = False


def warm_up() -> None:
    """Loads a tiny model, so that the real load finds transformers' one-time work done.

    A first load compiles about a thousand regular expressions and imports many modules.
    """
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    tiny = LlamaForCausalLM(LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes))
    LlamaForCausalLM.from_pretrained(None, config=tiny.config, state_dict=tiny.state_dict())


def load_model(folder: Path, options: ModelOptions) -> TorchModel:
    """Loads the tokenizer and the weights, and derives the scheduler's limits."""
    device = _resolve_device(options.device)
    free_bytes = free_memory_bytes(options.memory_limit_bytes) - _RUNTIME_BYTES
    tokenizer = _load_tokenizer(folder, options)
    # Eager attention is the reference for the check below; sdpa can skip a softcap.
    network = _load_network(
        AutoModelForCausalLM, folder, options, device, free_bytes, attn_implementation="eager"
    )
    kv_bytes_per_token = _switch_to_packed_attention(network)

    if device == "cuda":
        free_bytes = torch.cuda.mem_get_info()[0]
    else:
        free_bytes -= network.get_memory_footprint()
    kv_cache_tokens = int(free_bytes * _KV_CACHE_SHARE / kv_bytes_per_token)
    context_tokens = _resolve_context(_max_positions(network), options.context_tokens)
    if kv_cache_tokens < (options.context_tokens or min(context_tokens, _MIN_CONTEXT_TOKENS)):
        raise HeadraceError(
            f"the model does not fit in memory: it leaves {format_bytes(max(0, free_bytes))}, "
            "too little for one request; give it more, or lower --max-model-len"
        )
    default_budget = _CPU_PREFILL_BUDGET_TOKENS if device == "cpu" else _GPU_PREFILL_BUDGET_TOKENS
    limits = SchedulerLimits(
        max_sequences=options.max_sequences,
        prefill_budget_tokens=options.prefill_budget_tokens or default_budget,
        kv_cache_tokens=kv_cache_tokens,
    )
    return TorchModel(network, tokenizer, limits, min(context_tokens, kv_cache_tokens))


def load_embedding_model(folder: Path, options: ModelOptions) -> TorchEmbeddingModel:
    """Loads the tokenizer, and the weights without any head that predicts tokens."""
    device = _resolve_device(options.device)
    free_bytes = free_memory_bytes(options.memory_limit_bytes) - _RUNTIME_BYTES
    tokenizer = _load_tokenizer(folder, options)
    network = _load_network(AutoModel, folder, options, device, free_bytes)
    max_tokens = max_input_tokens(folder, network, _max_positions(network))
    limits = SchedulerLimits(
        max_sequences=options.max_sequences,
        prefill_budget_tokens=options.prefill_budget_tokens or _EMBEDDING_BUDGET_TOKENS,
        kv_cache_tokens=0,
    )
    context_tokens = _resolve_context(max_tokens, options.context_tokens)
    return TorchEmbeddingModel(network, tokenizer, limits, context_tokens, folder)


def _load_tokenizer(folder: Path, options: ModelOptions) -> Any:
    tokenizer = _from_pretrained(AutoTokenizer, folder, options)
    if not tokenizer.encode("a", add_special_tokens=False):
        raise HeadraceError("the model cannot be loaded: it has no tokenizer files")
    if template := options.chat_template:
        tokenizer.chat_template = template if "{" in template else Path(template).read_text()
    return tokenizer


def _load_network(
    auto_class: Any, folder: Path, options: ModelOptions, device: str, free_bytes: int, **args: Any
) -> Any:
    if folder.is_file():  # transformers would otherwise download kernels for some architectures
        args["quantization_config"] = GgufConfig(dequantize=True)
    dtype = _resolve_dtype(options.dtype, device, folder, free_bytes)
    network, loading_info = _from_pretrained(
        auto_class, folder, options, dtype=dtype, output_loading_info=True, **args
    )
    # transformers would fill these at random. BERT's pooler is a head, whose output is not used.
    if missing := [key for key in loading_info["missing_keys"] if not key.startswith("pooler.")]:
        cause = _describe_missing(missing, loading_info["unexpected_keys"])
        raise HeadraceError(f"the model cannot be loaded: {cause}")
    return network.to(device).eval()


def _from_pretrained(auto_class: Any, folder: Path, options: ModelOptions, **args: Any) -> Any:
    if folder.is_file():
        folder, args["gguf_file"] = folder.parent, folder.name
    return auto_class.from_pretrained(
        folder, local_files_only=True, trust_remote_code=options.trust_remote_code, **args
    )


def _describe_missing(missing: list[str], unexpected: Collection[str]) -> str:
    """Says which tensor the weights lack, or that they have it under a wrapper's name."""
    for prefix, wrapper in _WRAPPER_PREFIXES.items():
        if any(name.replace(f"{prefix}.", "") in missing for name in unexpected):
            return (
                f"its tensors' names have {prefix}. in them, which {wrapper} adds; "
                f"save model.{prefix} instead"
            )
    return f"its weights lack {min(missing)}"


def _resolve_device(requested: str) -> str:
    """Resolves `auto`, and rejects an accelerator that torch cannot use."""
    with warnings.catch_warnings(record=True) as torch_warnings:
        warnings.simplefilter("always")
        available = {
            "cuda": torch.cuda.is_available(),
            "mps": torch.backends.mps.is_available(),
            "cpu": True,
        }
    if requested == "auto":
        return next(device for device in available if available[device])
    if not available[requested]:
        # torch's warning names the driver's version.
        cause = f": {torch_warnings[0].message}" if torch_warnings else ""
        raise HeadraceError(
            f"torch {torch.__version__} (CUDA {torch.version.cuda}) cannot use {requested}, "
            f"and this replica does not fall back to the CPU{cause}"
        )
    return requested


def _resolve_dtype(requested: str, device: str, folder: Path, free_bytes: int) -> str:
    """Turns `auto` into float32 on a CPU if it fits easily, as most CPUs are far faster in it."""
    if requested == "auto" and folder.is_file():  # `auto` would be float32 whatever its size
        float32_bytes = _FLOAT32_BYTES_PER_GGUF_BYTE * folder.stat().st_size
        return "float32" if device == "cpu" and 2 * float32_bytes < free_bytes else "bfloat16"
    if requested != "auto" or device != "cpu":
        return requested
    files = list(folder.glob("*.safetensors")) or list(folder.glob("*.bin"))
    checkpoint_bytes = sum(file.stat().st_size for file in files)
    return "float32" if 4 * checkpoint_bytes < free_bytes else "auto"


def _max_positions(network: Any) -> int:
    config = network.config.get_text_config()
    max_tokens: int = getattr(config, "max_position_embeddings", None) or 2048
    rope = getattr(config, "rope_parameters", None) or {}
    # Past its original length, LongRoPE rescales the positions of every sequence in the batch.
    if rope.get("rope_type") == "longrope":
        max_tokens = rope.get("original_max_position_embeddings", max_tokens)
    return max_tokens


def _resolve_context(max_tokens: int, requested_tokens: int | None) -> int:
    """Returns the context length in tokens, and rejects one that is over the model's."""
    if requested_tokens and requested_tokens > max_tokens:
        raise BadInput(
            f"--max-model-len {requested_tokens} is over this model's limit of {max_tokens}"
        )
    return requested_tokens or max_tokens


@torch.inference_mode()
def _switch_to_packed_attention(network: Any) -> int:
    """Switches to packed attention, and returns the bytes of KV cache that one token takes.

    It first runs a few tokens with the model's own attention, and rejects a model whose logits
    change once those tokens are packed and chunked.
    """
    tokens = list(range(5, 11))
    expected = network(torch.tensor([tokens], device=network.device)).logits[0, -1].float().cpu()
    first = Sequence(tokens, len(tokens), SamplingParams(max_tokens=1))
    second = Sequence(tokens, len(tokens), SamplingParams(max_tokens=1))
    try:
        layer_types = set(getattr(network.config.get_text_config(), "layer_types", None) or ())
        if unsupported := layer_types - _SUPPORTED_LAYER_TYPES:
            raise NotImplementedError(f"it has {min(unsupported)} layers")
        network.set_attn_implementation(attention.IMPLEMENTATION_NAME)
        forward(network, [ScheduledSequence(first, 2), ScheduledSequence(second, 5)])
        first.num_computed_tokens, second.num_computed_tokens = 2, 5
        actual = forward(network, [ScheduledSequence(first, 4), ScheduledSequence(second, 1)])
        tolerance = 0.001 if network.dtype == torch.float32 else 0.1
        if not first.kv_cache or (actual - expected).norm() > tolerance * expected.norm():
            raise NotImplementedError("it keeps state outside its attention")
    except (NotImplementedError, TypeError, RuntimeError) as error:
        raise HeadraceError(
            f"the transformers engine cannot batch {type(network).__name__} ({error}); "
            "use the vllm engine"
        ) from None
    return sum(tensor[0, :, 0].nbytes for layer in first.kv_cache.values() for tensor in layer)
