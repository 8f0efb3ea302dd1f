"""Names the common mistakes of an upload, each with its fix, before the download."""

import re
from collections.abc import Iterable

from headrace_core.errors import BadInput
from serve.weights.for_engine.listed_folder import ListedFolder
from serve.weights.for_engine.names import VOCABULARY
from serve.weights.for_engine.use import EngineUse

_SHARD = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})\.\w+)")
_POINTER_BYTES = range(100, 200)  # three short lines, of which only the size varies
_POINTER_START = b"version https://git-lfs"
# transformers' tokenizers that work on bytes or characters, and have no vocabulary.
_TOKENIZERS_WITHOUT_FILES = ("ByT5", "Canine", "Dia", "Perceiver")


def require_all_shards(folder: ListedFolder, paths: Iterable[str]) -> None:
    """Rejects files such as `model-00001-of-00003.safetensors` of which a number is missing."""
    numbers: dict[tuple[str, int, str, int], set[int]] = {}
    for match in filter(None, map(_SHARD.fullmatch, paths)):
        key = match[1], len(match[2]), match[3], int(match[4])
        numbers.setdefault(key, set()).add(int(match[2]))
    for (start, digits, end, count), present in numbers.items():
        if len(present) < count:  # some tools count from 0
            missing = next(number for number in range(1, count + 1) if number not in present)
            raise BadInput(
                f"{folder.name} has {len(present)} of {count} shards, and lacks "
                f"{start}{missing:0{digits}}{end}; name a folder that has them all"
            )


def require_content(folder: ListedFolder, paths: Iterable[str]) -> None:
    """Rejects files that are git-lfs pointers or empty. Give it only those that must be loaded."""
    for path in paths:
        file = folder.files[path]
        if not file.size:
            raise BadInput(f"{path} in {folder.name} is empty; copy it again")
        if file.size in _POINTER_BYTES and folder.read(file).startswith(_POINTER_START):
            raise BadInput(
                f"{path} is a git-lfs pointer in {folder.name}; run `git lfs pull` in the clone, "
                "and copy it again if this is a copy"
            )


def check_tokenizer(folder: ListedFolder, use: EngineUse) -> str:
    """Says that the engine would find no tokenizer, and what to do. Is empty if it would.

    Raises `BadInput` if the tokenizer's file is there without its content.
    """
    if use.is_vllm and use.has_flag("tokenizer", "skip-tokenizer-init", "tokens-only"):
        return ""
    # Beside tokenizer.json, the older formats are not opened.
    require_content(folder, folder.glob("tokenizer.json") or folder.glob("*.model"))
    if not _lacks_tokenizer(folder):
        return ""
    fix = "copy tokenizer.json and tokenizer_config.json from its base model"
    if use.is_vllm:
        fix += ", or pass --tokenizer"
    return f"{folder.name} has no tokenizer files; {fix}"


def _lacks_tokenizer(folder: ListedFolder) -> bool:
    """Returns whether a folder is sure to lack the tokenizer that its model needs."""
    config = folder.read_object("config.json")
    if not (config.get("model_type") or config.get("architectures") or folder.glob("params.json")):
        return False  # nothing says that it is a model of text
    if any(map(VOCABULARY.fullmatch, folder.glob("*"))):
        return False
    settings = folder.read_object("tokenizer_config.json")
    name = str(settings.get("tokenizer_class") or config.get("tokenizer_class"))
    return "auto_map" not in settings and not name.startswith(_TOKENIZERS_WITHOUT_FILES)
