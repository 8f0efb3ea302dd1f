"""Loads a folder into a `TorchModel`, sized to the memory that is there."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import (
    AttentionInterface,
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
)
from transformers.utils import logging as transformers_logging

from headrace_core.errors import BadInput, HeadraceError
from headrace_core.units import format_bytes
from serve.engines.native.schedule import Limits
from serve.engines.native.sequence import Sampling, Sequence, Work
from serve.engines.transformers import attention
from serve.engines.transformers.halves import halvable_layers
from serve.engines.transformers.model import TorchModel, forward
from serve.memory import free_memory_bytes

AttentionInterface.register(attention.NAME, attention.packed_attention)
transformers_logging.disable_progress_bar()

_RUNTIME_BYTES = 500 << 20  # torch and transformers themselves
_MEMORY_SHARE = 0.5  # of what the weights leave; the rest is for activations and room to grow
_PLAIN_LAYERS = {"full_attention", "sliding_attention"}


@dataclass(frozen=True)
class Options:
    dtype: str = "auto"
    device: str = "auto"
    sequences: int = 32
    context_tokens: int | None = None
    prompt_tokens: int | None = None
    memory_limit_bytes: int | None = None
    chat_template: str | None = None
    trust_remote_code: bool = False


def rehearse() -> None:
    """Loads a toy, because a first load compiles a thousand patterns and imports much more."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    toy = LlamaForCausalLM(LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes))
    LlamaForCausalLM.from_pretrained(None, config=toy.config, state_dict=toy.state_dict())


def load_model(folder: Path, options: Options) -> TorchModel:
    device = _device(options.device)
    free_bytes = free_memory_bytes(options.memory_limit_bytes) - _RUNTIME_BYTES
    local = {"local_files_only": True, "trust_remote_code": options.trust_remote_code}
    tokenizer = AutoTokenizer.from_pretrained(folder, **local)
    if not tokenizer.encode("a", add_special_tokens=False):
        raise HeadraceError("the model cannot be loaded: it has no tokenizer files")
    if template := options.chat_template:
        tokenizer.chat_template = template if "{" in template else Path(template).read_text()
    network, report = AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=_dtype(options.dtype, device, folder, free_bytes),
        attn_implementation="eager",  # the reference for the check below; sdpa can skip a softcap
        output_loading_info=True,
        **local,
    )
    if missing := sorted(report["missing_keys"]):  # transformers would fill them at random
        raise HeadraceError(f"the model cannot be loaded: its weights lack {missing[0]}")
    network = network.to(device).eval()
    token_bytes = _switch_to_packed_attention(network)

    if device == "cuda":
        free_bytes = torch.cuda.mem_get_info()[0]
    else:
        free_bytes -= network.get_memory_footprint()
    halvable = halvable_layers(network)
    halves_bytes = sum(layer.weight.nbytes // 2 for layer in halvable)
    if 2 * halves_bytes < free_bytes:
        free_bytes -= halves_bytes
    else:
        halvable = []
    memory_tokens = int(free_bytes * _MEMORY_SHARE / token_bytes)
    context_tokens = _context_tokens(network.config.get_text_config(), options.context_tokens)
    if memory_tokens < (options.context_tokens or min(context_tokens, 256)):
        raise HeadraceError(
            f"the model does not fit in memory: it leaves {format_bytes(max(0, free_bytes))}, "
            "too little for one request; give it more, or lower --max-model-len"
        )
    prompt_tokens = options.prompt_tokens or (128 if device == "cpu" else 2048)
    limits = Limits(options.sequences, prompt_tokens, memory_tokens)
    return TorchModel(network, tokenizer, limits, min(context_tokens, memory_tokens), halvable)


def _device(asked: str) -> str:
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        found = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if asked == "auto":
        return next((name for name, available in found.items() if available), "cpu")
    if not found.get(asked, True):
        why = f": {complaints[0].message}" if complaints else ""  # names the driver's version
        raise HeadraceError(
            f"torch {torch.__version__} (CUDA {torch.version.cuda}) cannot use {asked}, "
            f"and this replica does not fall back to the CPU{why}"
        )
    return asked


def _dtype(asked: str, device: str, folder: Path, free_bytes: int) -> str:
    """Most CPUs are far quicker in float32, so it is used when it fits easily."""
    if asked != "auto" or device != "cpu":
        return asked
    files = [*folder.glob("*.safetensors")] or [*folder.glob("*.bin")]
    return "float32" if 4 * sum(file.stat().st_size for file in files) < free_bytes else "auto"


def _context_tokens(config: Any, asked: int | None) -> int:
    longest: int = getattr(config, "max_position_embeddings", None) or 2048
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":  # past this, one long request would change them all
        longest = rope.get("original_max_position_embeddings", longest)
    if asked and asked > longest:
        raise BadInput(f"--max-model-len {asked} is over this model's limit of {longest}")
    return asked or longest


@torch.inference_mode()
def _switch_to_packed_attention(network: Any) -> int:
    """Proves on a few tokens that packing changes nothing. Returns one token's memory in bytes."""
    tokens = list(range(5, 11))
    expected = network(torch.tensor([tokens], device=network.device)).logits[0, -1].float().cpu()
    first, second = (Sequence(tokens, len(tokens), Sampling(1)) for _ in range(2))
    try:
        kinds = set(getattr(network.config.get_text_config(), "layer_types", None) or ())
        if kinds - _PLAIN_LAYERS:
            raise NotImplementedError(f"it has {min(kinds - _PLAIN_LAYERS)} layers")
        network.set_attn_implementation(attention.NAME)
        forward(network, [Work(first, 2), Work(second, 5)])
        first.computed, second.computed = 2, 5
        actual = forward(network, [Work(first, 4), Work(second, 1)])
        tolerance = 0.001 if network.dtype == torch.float32 else 0.1
        if not first.memory or (actual - expected).norm() > tolerance * expected.norm():
            raise NotImplementedError("it keeps state outside its attention")
    except (NotImplementedError, TypeError, RuntimeError) as error:
        raise HeadraceError(
            f"the transformers engine cannot batch {type(network).__name__} ({error}); "
            "use the vllm engine"
        ) from None
    return sum(t[0, :, 0].nbytes for layer in first.memory.values() for t in layer)
