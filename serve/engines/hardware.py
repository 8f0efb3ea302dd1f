"""Checks this machine's accelerators and memory, without importing torch."""

import os
from pathlib import Path

from headrace_core.errors import HeadraceError
from headrace_core.gpus import Gpu, visible_gpus
from headrace_core.units import format_bytes
from serve.memory import free_memory_bytes


def has_accelerator() -> bool:
    """Returns whether this process sees an NVIDIA GPU, an AMD GPU or a TPU."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return False
    return bool(visible_gpus()) or Path("/dev/kfd").exists() or "TPU_WORKER_ID" in os.environ


def require_memory(weight_bytes: int, gpus: list[Gpu], limit_bytes: int | None) -> None:
    """Rejects weights that are larger than the GPUs' memory or, without GPUs, the machine's."""
    if any(gpu.memory_bytes is None for gpu in gpus):
        return
    if gpus:
        available_bytes = sum(gpu.memory_bytes or 0 for gpu in gpus)
        advice = f"its {len(gpus)} GPU(s) hold {format_bytes(available_bytes)}; ask for more GPUs"
    else:
        available_bytes = free_memory_bytes(limit_bytes)
        advice = f"{format_bytes(available_bytes)} is free within its limits; give it more memory"
    if weight_bytes > available_bytes:
        raise HeadraceError(
            f"the model does not fit in memory: its weights take {format_bytes(weight_bytes)} "
            f"and {advice}, or use a smaller model"
        )
