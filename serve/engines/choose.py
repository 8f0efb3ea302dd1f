"""Picks and builds the engine."""

import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from headrace_core.errors import HeadraceError
from manifests.spec import EngineName
from serve.engines.engine import Engine, EngineSettings
from serve.engines.hardware import has_accelerator

VLLM_VARIABLE = "HEADRACE_VLLM"


def find_vllm() -> str | None:
    """The `vllm` command, which may belong to another Python environment than ours."""
    if named := os.environ.get(VLLM_VARIABLE):
        return shutil.which(named)
    return shutil.which("vllm", path=Path(sys.executable).parent) or shutil.which("vllm")


def resolve_engine(asked: EngineName, gpus: int) -> EngineName:
    """Refuses an engine that cannot run here, before any weights are fetched for it."""
    if asked == "synthetic":
        return asked
    if gpus and not has_accelerator():
        raise HeadraceError(
            f"this replica was given {gpus} GPU(s) but sees none, and does not fall back to "
            "the CPU; check the node's driver and the pod's runtimeClassName"
        )
    name = asked
    if asked == "auto":
        name = "vllm" if find_vllm() and has_accelerator() else "transformers"
    if name == "vllm" and not find_vllm():
        raise HeadraceError(
            "vLLM is not installed: install Headrace with its [vllm] extra, "
            f"or set {VLLM_VARIABLE} to the path of a `vllm` command"
        )
    if name == "transformers" and not (find_spec("torch") and find_spec("transformers")):
        raise HeadraceError(
            "the transformers engine is not installed: install Headrace with its [transformers] "
            "extra (pip install '.[transformers]' in a checkout)"
        )
    return name


def build_engine(asked: EngineName, settings: EngineSettings) -> Engine:
    from serve.engines.synthetic import SyntheticEngine
    from serve.engines.transformers.engine import TransformersEngine
    from serve.engines.vllm.engine import VllmEngine
    from serve.engines.vllm.follower import VllmFollower

    match resolve_engine(asked, settings.gpus):
        case "vllm":
            return (VllmFollower if settings.rank else VllmEngine)(settings, find_vllm() or "vllm")
        case "transformers":
            return TransformersEngine(settings)
        case _:
            return SyntheticEngine(settings)
