"""Says why vLLM ended, from the last of its output."""

import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from headrace_core.gpus import nvidia_smi

_LAST_LINES = 12


def explain(ending: str, lines: Sequence[str], executable: str) -> str:
    shown = "\n".join([*_root_cause(lines[:-_LAST_LINES]), *lines[-_LAST_LINES:]])
    return f"vLLM {ending}{_driver_fault(lines, executable)}. Its last lines:\n{shown}"


def _root_cause(lines: Iterable[str]) -> list[str]:
    """vLLM's last words are often only "see root cause above"."""
    return [line for line in lines if re.search(r"\b\w+Error: ", line)][:1]


def _driver_fault(lines: Sequence[str], executable: str) -> str:
    old_driver = "driver on your system is too old|driver version is insufficient|Error 80[34]"
    if not any(re.search(old_driver, line) for line in lines):
        return ""
    driver = re.search(r"Driver Version: ([\d.]+) +CUDA Version: ([\d.]+)", nvidia_smi())
    has = f" {driver[1]}, which supports CUDA {driver[2]}," if driver else ""
    return f": the NVIDIA driver{has} is too old for this vLLM's CUDA {_cuda_version(executable)}"


def _cuda_version(executable: str) -> str:
    for file in Path(executable).resolve().parent.parent.glob("lib/*/*-packages/torch/version.py"):
        if found := re.search(r"^cuda\b.*'([\d.]+)'", file.read_text(), re.M):
            return found[1]
    return os.environ.get("CUDA_VERSION", "version")
