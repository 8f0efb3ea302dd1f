"""Keeps what vLLM compiles beside the weights, under a key of all that makes it valid.

    CACHE/compiled/KEY/     vLLM's cache root for one model: graphs, kernels and tuning results
    CACHE/vllm/modelinfos/  what vLLM has found out about each architecture
    CACHE/triton/  CACHE/flashinfer/  CACHE/cuda/

All but the first serve every model, and their libraries key each entry themselves.
"""

import hashlib
import json
import os
import platform
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from headrace_core.gpus import nvidia_smi
from serve.cache_folder import cache_folder
from serve.engines.compile_cache import CompileCache
from serve.engines.engine import EngineSettings

ROOT_VARIABLE = "VLLM_CACHE_ROOT"
_KERNEL_FOLDERS = {
    "TRITON_CACHE_DIR": "triton",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    "CUDA_CACHE_PATH": "cuda",
}
_MODEL_INFOS = "modelinfos"
_MAX_KEYS = 32
_COMPILERS = ("vllm", "torch", "triton", "pytorch_triton", "flashinfer", "transformers", "nvidia")
_VARIABLE_PREFIXES = ("VLLM_", "TORCH", "PYTORCH_", "TRITON_", "FLASHINFER_")
_PER_POD_VARIABLES = ("VLLM_HOST_IP",)
# Under `up`, each replica has its adapters in a folder of its own. `weights` covers their content.
_FOLDER = re.compile(r"""(?<![^=\s"'])/[^=,\s"']*/""")


def cache_variables() -> dict[str, str]:
    """Returns where vLLM and its libraries cache, until the model's own root is known."""
    folders = {ROOT_VARIABLE: "vllm", **_KERNEL_FOLDERS}
    return {name: str(cache_folder() / folder) for name, folder in folders.items()}


def open_cache(
    executable: str, settings: EngineSettings, weights: str
) -> tuple[CompileCache, dict[str, str]]:
    """Returns a model's cache, and the variables that make vLLM use it.

    A folder that the user has moved with its variable is left out.
    """
    key = cache_key(executable, settings, weights, os.environ)
    folders = {
        name: cache_folder() / name
        for variable, name in _KERNEL_FOLDERS.items()
        if variable not in os.environ
    }
    if ROOT_VARIABLE in os.environ:
        return CompileCache(key, folders), {}
    root, model_infos = cache_folder() / "compiled" / key, cache_folder() / "vllm" / _MODEL_INFOS
    with suppress(OSError):  # vLLM says so itself if it cannot write its cache
        root.mkdir(parents=True, exist_ok=True)
        root.touch()
        model_infos.mkdir(parents=True, exist_ok=True)
        _remove_least_recently_used(root.parent)
    with suppress(OSError):  # an earlier start has made it
        (root / _MODEL_INFOS).symlink_to(os.path.relpath(model_infos, root))
    folders = {"compiled": root, _MODEL_INFOS: model_infos} | folders  # the most useful first
    return CompileCache(key, folders), {ROOT_VARIABLE: str(root)}


def cache_key(
    executable: str, settings: EngineSettings, weights: str, variables: Mapping[str, str]
) -> str:
    """Returns a hash of the model, its flags and variables, the compilers and the hardware."""
    gpus = nvidia_smi("--query-gpu=name,driver_version", "--format=csv,noheader")
    parts = {
        "weights": weights,
        "flags": [_FOLDER.sub("", arg) for arg in settings.args],
        "ranks": [settings.gpus, len(settings.hosts), settings.rank],
        "variables": {
            name: value
            for name, value in variables.items()
            if name.startswith(_VARIABLE_PREFIXES) and name not in _PER_POD_VARIABLES
        },
        "compilers": _installed_compilers(Path(executable)),
        "gpus": sorted(set(gpus.splitlines())),
        "cpu": [platform.machine(), "" if gpus else _cpu_features()],
        "folder": str(cache_folder()),  # compiled files name each other by absolute paths
    }
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _installed_compilers(executable: Path) -> list[str]:
    """Returns the names and versions of Python and the compilers in vLLM's environment."""
    root = executable.resolve().parent.parent
    return sorted(
        str(info.relative_to(root))
        for info in root.glob("lib/*/*-packages/*.dist-info")
        if info.name.lower().startswith(_COMPILERS)
    )


def _cpu_features() -> str:
    """Returns the instruction sets of the CPU, for which a build without a GPU compiles."""
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return ""


def _remove_least_recently_used(folder: Path) -> None:
    newest_first = sorted(folder.iterdir(), key=lambda root: -root.stat().st_mtime_ns)
    for root in newest_first[_MAX_KEYS:]:
        shutil.rmtree(root, ignore_errors=True)
