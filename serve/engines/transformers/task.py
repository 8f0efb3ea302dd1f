"""Decides, as vLLM does, whether a model is served to generate text or for its embeddings."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from headrace_core.errors import HeadraceError
from manifests.parse.command_line import flag_value
from manifests.parse.kserve_to_vllm import VLLM_FLAGS_BY_TASK

_SCORING_SUFFIXES = ("Classification", "ClassificationModel", "RewardModel", "RewardModeling")
_GENERATING_SUFFIXES = ("LMHeadModel", "ChatModel")
_EMBEDDING_SUFFIXES = ("Model", "ForMaskedLM", "ForTextEncoding")


def choose_task(folder: Path, args: Sequence[str]) -> Literal["generate", "embed"]:
    """Goes by the flags, then by sentence-transformers' files, and then by the architecture."""
    task = flag_value(args, "task") or "auto"
    args = [*VLLM_FLAGS_BY_TASK.get(task, ()), *args]
    runner, convert = flag_value(args, "runner"), flag_value(args, "convert")
    if runner == "generate" or task in ("generate", "text_generation"):
        return "generate"
    if convert == "embed":
        return "embed"
    config = read_json(folder / "config.json")
    architecture = (config.get("architectures") or [""])[0]
    if task != "auto" or convert == "classify" or architecture.endswith(_SCORING_SUFFIXES):
        raise HeadraceError(
            "the transformers engine generates text and embeddings, and this model is to score "
            "or classify; use the vllm engine"
        )
    if runner == "pooling" or "Pooling" in dict(sentence_modules(folder)):
        return "embed"
    has_own_generator = "AutoModelForCausalLM" in config.get("auto_map", {})
    if has_own_generator or architecture.endswith(_GENERATING_SUFFIXES):
        return "generate"
    return "embed" if architecture.endswith(_EMBEDDING_SUFFIXES) else "generate"


def sentence_modules(folder: Path) -> list[tuple[str, Path]]:
    """Returns the class name and the folder of each stage of a sentence-transformers model."""
    modules = []
    for module in read_json(folder / "modules.json"):
        path = Path(module["path"])
        if path.is_absolute() or ".." in path.parts:
            raise HeadraceError(f"the model cannot be loaded: modules.json leads out to {path}")
        modules.append((module["type"].rpartition(".")[2], folder / path))
    return modules


def read_json(path: Path) -> Any:
    """Returns what a model's optional file holds, or an empty object."""
    return json.loads(path.read_bytes()) if path.exists() else {}
