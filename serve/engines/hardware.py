"""The GPUs and memory of this machine, found without importing torch."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from manifests.errors import HeadraceError
from manifests.quantity import show_bytes
from serve.memory import free_memory_bytes


@dataclass(frozen=True)
class Gpu:
    id: str  # as CUDA_VISIBLE_DEVICES takes it
    memory_bytes: int | None


def nvidia_smi(*args: str) -> str:
    try:
        done = subprocess.run(["nvidia-smi", *args], capture_output=True, text=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return done.stdout if done.returncode == 0 else ""


def visible_gpus() -> list[Gpu]:
    listing = nvidia_smi("--query-gpu=index,uuid,memory.total", "--format=csv,noheader,nounits")
    rows = [[cell.strip() for cell in line.split(",")] for line in listing.splitlines()]
    rows = [row for row in rows if len(row) == 3]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    ids = [row[0] for row in rows] if chosen is None else chosen.replace(" ", "").split(",")
    gpus = []
    for id in filter(None, ids):
        mebibytes = next((m for index, uuid, m in rows if id == index or uuid[:12] == id[:12]), "")
        if mebibytes or id.startswith("MIG-"):
            gpus.append(Gpu(id, int(mebibytes) << 20 if mebibytes.isdigit() else None))
    return gpus


def has_accelerator() -> bool:
    """An NVIDIA GPU, an AMD GPU or a TPU."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return False
    return bool(visible_gpus()) or Path("/dev/kfd").exists() or "TPU_WORKER_ID" in os.environ


def require_memory(weight_bytes: int, gpus: list[Gpu], limit_bytes: int | None) -> None:
    """Refuses weights that are larger than the GPUs' memory or, without GPUs, the machine's."""
    if any(gpu.memory_bytes is None for gpu in gpus):
        return
    if gpus:
        room_bytes = sum(gpu.memory_bytes or 0 for gpu in gpus)
        where = f"its {len(gpus)} GPU(s) hold {show_bytes(room_bytes)}; ask for more GPUs"
    else:
        room_bytes = free_memory_bytes(limit_bytes)
        where = f"{show_bytes(room_bytes)} is free within its limits; give it more memory"
    if weight_bytes > room_bytes:
        raise HeadraceError(
            f"the model does not fit in memory: its weights take {show_bytes(weight_bytes)} "
            f"and {where}, or use a smaller model"
        )
