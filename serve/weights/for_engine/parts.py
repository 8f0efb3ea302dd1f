"""Finds what an engine opens besides the checkpoint: configs, the tokenizer, code and heads."""

import posixpath
import re

from serve.weights.for_engine.listed_folder import ListedFolder
from serve.weights.for_engine.names import CHECKPOINT, TOKENIZER_DATA, WEIGHTS, is_leftover
from serve.weights.for_engine.use import EngineUse
from serve.weights.selection import without_redundant

_SMALL_FILE_BYTES = 1 << 20  # a file under this size is fetched even if nothing is known to open it
# The folders from which transformers' processors, and vLLM's models of audio, load further parts.
_PART_FOLDER = re.compile(r"(additional_chat_templates|\w+_(tokenizer|processor)|whisper-[\w-]+)/")
# The heads that some of vLLM's models load from beside their checkpoint.
_VLLM_HEADS = re.compile(
    r"(joint_head|readout)\.safetensors|(sparse_linear|colbert_linear|mask_embedding)\.pt"
)


def small_files(folder: ListedFolder) -> list[str]:
    """Returns the configs, the tokenizer, the code and whatever else is small, at the top level."""
    return [
        name
        for name in folder.glob("*")
        if not WEIGHTS.fullmatch(name)
        and (folder.files[name].size < _SMALL_FILE_BYTES or TOKENIZER_DATA.fullmatch(name))
    ]


def further_parts(folder: ListedFolder, use: EngineUse) -> list[str]:
    """Returns the heads, the adapter and the subfolders that belong to the model."""
    paths = all_but_leftovers(folder)
    if folder.glob("*.py") and use.has_flag("trust-remote-code"):  # its code may open any of them
        return [path for path in paths if not CHECKPOINT.fullmatch(path)]
    stages = _sentence_stages(folder)
    return [
        path
        for path in paths
        if path.startswith(stages)
        or _PART_FOLDER.match(path)
        or (path.startswith("adapter_model.") and "adapter_config.json" in folder.files)
        or (use.is_vllm and _VLLM_HEADS.fullmatch(path))
    ]


def all_but_leftovers(folder: ListedFolder) -> list[str]:
    """Returns what may be needed of a folder whose use is not known in detail."""
    files = [file for file in folder.as_listing() if not is_leftover(file.path)]
    return [file.path for file in without_redundant(files)]


def _sentence_stages(folder: ListedFolder) -> tuple[str, ...]:
    """Returns the subfolders that sentence-transformers' `modules.json` names, with a slash."""
    modules = folder.read_json("modules.json")
    return tuple(
        posixpath.normpath(str(module.get("path"))) + "/"
        for module in (modules if isinstance(modules, list) else [])
        if isinstance(module, dict)
    )
