"""Finds the one set of weights that an engine loads, by the same rules as the engine."""

import posixpath
import re
from typing import Any

from headrace_core.errors import BadInput
from serve.weights.for_engine.listed_folder import ListedFolder
from serve.weights.for_engine.mistakes import require_all_shards
from serve.weights.for_engine.use import EngineUse
from serve.weights.selection import require_model
from serve.weights.source import File

_SAFETENSORS_INDEX = "model.safetensors.index.json"
_PYTORCH_INDEX = "pytorch_model.bin.index.json"
_MISTRAL = "consolidated*.safetensors"
_INDEX_BY_PATTERN = {
    "*.safetensors": _SAFETENSORS_INDEX,
    "*.bin": _PYTORCH_INDEX,
    _MISTRAL: "consolidated.safetensors.index.json",
}
# For each --load-format, the patterns of which vLLM takes the first that matches.
_VLLM_PATTERNS = {
    "auto": (_MISTRAL, "*.safetensors", "*.bin", "*.pt"),
    "hf": ("*.safetensors", "*.bin", "*.pt"),
    "mistral": (_MISTRAL,),
    "pt": ("*.pt",),
    "npcache": ("*.bin", "*.pt"),
    "dummy": (),
    **dict.fromkeys(
        ("safetensors", "fastsafetensors", "instanttensor", "runai_streamer"), ("*.safetensors",)
    ),
}
# The architectures for which vLLM looks for weights in places of their own.
_OWN_LAYOUT = ("Cosmos3", "Flint", "JinaEmbeddings")
# Another whole copy of the model, as opposed to a further part such as `model_mtp.safetensors`.
_COPY = re.compile(r"consolidated.*|(pytorch_)?model(\.\w+)?(-\d+-of-\d+)?\.\w+")


def has_checkpoint(folder: ListedFolder) -> bool:
    """Returns whether the folder's top level has weights other than GGUF."""
    return any(map(folder.glob, _VLLM_PATTERNS["hf"]))


def has_own_layout(config: dict[str, Any], use: EngineUse) -> bool:
    """Returns whether vLLM finds the weights by other rules than those of its default loader."""
    is_special = any(name in str(config.get("architectures")) for name in _OWN_LAYOUT)
    return use.is_vllm and (is_special or use.load_format not in _VLLM_PATTERNS)


def checkpoint_files(folder: ListedFolder, config: dict[str, Any], use: EngineUse) -> list[str]:
    """Returns the weights that the engine loads, with their index. Raises `BadInput`."""
    if not use.is_vllm:
        require_model(folder.as_listing(), folder.name)
        return _for_transformers(folder, config)
    if use.load_format == "dummy":
        return []
    config_elsewhere = [File("config.json", 0, "")] if use.has_flag("hf-config-path") else []
    require_model([*folder.as_listing(), *config_elsewhere], folder.name)
    # vLLM applies --ignore-patterns only to its own downloads, so they may well match everything.
    for candidates in (folder.without(use.ignore_patterns), folder):
        if weights := _for_vllm(candidates, use.load_format):
            return weights
    patterns = " or ".join(_VLLM_PATTERNS[use.load_format])
    fix = "convert it to safetensors" if use.load_format == "auto" else "remove --load-format"
    raise BadInput(f"{folder.name} has no {patterns} for vLLM to load; {fix}")


def _for_vllm(folder: ListedFolder, load_format: str) -> list[str]:
    for pattern in _VLLM_PATTERNS[load_format]:
        names = [name for name in folder.glob(pattern) if not name.startswith((".", "adapter_"))]
        # vLLM reads no index of .bin files, so a stale one does no harm.
        index = "" if "pytorch_model.bin" in names else _INDEX_BY_PATTERN.get(pattern, "")
        if names and index in folder.files:
            return _indexed(folder, index)
        if names:
            return _without_copies(folder, names)
    return []


def _for_transformers(folder: ListedFolder, config: dict[str, Any]) -> list[str]:
    names = ["model.safetensors", _SAFETENSORS_INDEX, "pytorch_model.bin", _PYTORCH_INDEX]
    if isinstance(explicit := config.get("transformers_weights"), str):
        names = [explicit]
    for name in names:
        if name in folder.files and "config.json" in folder.files:
            return _indexed(folder, name) if name.endswith(".index.json") else [name]
    if folder.glob(_MISTRAL):
        raise BadInput(f"{folder.name} is in Mistral's own format only; use the vllm engine")
    for pattern, index in _INDEX_BY_PATTERN.items():
        if folder.glob(f"*-of-{pattern}"):
            raise BadInput(f"{folder.name} has shards but no {index}; copy that file too")
    raise BadInput(
        f"{folder.name} has no {names[0]} beside a config.json, which the transformers engine "
        "needs; rename its weights, or use the vllm engine"
    )


def _indexed(folder: ListedFolder, index: str) -> list[str]:
    """Returns an index and the shards that it names, all of which must exist."""
    weight_map = folder.read_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise BadInput(
            f"{index} in {folder.name} is not JSON with a weight_map; copy it again, "
            "after `git lfs pull` if it is from a clone"
        )
    shards = sorted(set(map(posixpath.normpath, set(map(str, weight_map.values())))))
    if missing := [shard for shard in shards if shard not in folder.files]:
        is_stale = missing == shards and index.removesuffix(".index.json") in folder.files
        fix = "remove the index, which is of an earlier save" if is_stale else "copy the rest"
        raise BadInput(
            f"{folder.name} lacks {len(missing)} of the {len(shards)} files that {index} names, "
            f"such as {missing[0]}; {fix}"
        )
    if all(tensor.startswith("_orig_mod.") for tensor in weight_map):
        raise BadInput(
            f"every tensor's name in {index} of {folder.name} starts with _orig_mod., which "
            "torch.compile adds; save model._orig_mod instead"
        )
    return [index, *shards]


def _without_copies(folder: ListedFolder, names: list[str]) -> list[str]:
    """Drops second copies of the model, such as `model.fp16.safetensors`, where no index does."""
    for standard in (r"(pytorch_)?model\.\w+", r"(pytorch_)?model-\d+-of-\d+\.\w+"):
        if kept := [name for name in names if re.fullmatch(standard, name)]:
            names = kept + [name for name in names if not _COPY.fullmatch(name)]
            break
    require_all_shards(folder, names)
    return names
