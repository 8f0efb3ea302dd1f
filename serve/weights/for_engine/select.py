"""Selects the files that one engine, with its flags, will open."""

import posixpath
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from headrace_core.errors import BadInput, closest
from manifests.parse.command_line import flag_value
from manifests.parse.vllm_config import CONFIG_FLAG
from manifests.stores.gguf import is_gguf
from serve.weights.for_engine.checkpoint import checkpoint_files, has_checkpoint, has_own_layout
from serve.weights.for_engine.gguf import gguf_files, only_gguf
from serve.weights.for_engine.listed_folder import ListedFolder
from serve.weights.for_engine.mistakes import check_tokenizer, require_content
from serve.weights.for_engine.names import is_leftover
from serve.weights.for_engine.parts import all_but_leftovers, further_parts, small_files
from serve.weights.for_engine.use import EngineUse, named_paths
from serve.weights.selection import (
    is_archive,
    matching,
    require_safe_paths,
    weight_bytes,
    without_redundant,
)
from serve.weights.source import File, ReadFile


@dataclass(frozen=True)
class Selection:
    """The files to fetch, and what they say about the model."""

    files: list[File]
    model_path: str  # the folder or the GGUF file to give the engine, relative to the source
    weight_bytes: int  # the size of the checkpoint, which is the least memory that loading takes
    missing_tokenizer: str  # says that there is none and what to do, or is empty


def select_model(
    listing: Sequence[File], source_name: str, read: ReadFile, use: EngineUse
) -> Selection:
    """Chooses the model's files. Raises `BadInput` for a mistake that would stop the engine."""
    contents: dict[File, bytes] = {}

    def read_once(file: File) -> bytes:
        if file not in contents:
            contents[file] = read(file)
        return contents[file]

    source = ListedFolder.of(_without_folder_markers(listing), source_name, read_once)
    for path in named_paths([flag_value(use.args, CONFIG_FLAG) or ""], use.roots, source.files):
        if path in source.files:
            use = use.with_config_file(source.read(source.files[path]))
    model_path, missing_tokenizer = _find_model(source, use), ""
    if is_gguf(model_path) and model_path in source.files:
        folder = source.under(posixpath.dirname(model_path))
        weights = gguf_files(folder, posixpath.basename(model_path), use)
        paths, model_path = [*weights, *small_files(folder)], folder.prefix + weights[0]
        require_content(folder, weights)
        size = sum(folder.files[path].size for path in weights)
    else:
        folder = source.under(model_path)
        paths, size = _folder_files(folder, use)
        missing_tokenizer = check_tokenizer(folder, use)
    # What was read is kept too, so that the same choice can be made while the store is away.
    chosen = [*(folder.files[path] for path in paths), *contents]
    files = _with_requested(source, chosen, use, folder.prefix)
    return Selection(files, model_path, size, missing_tokenizer)


def select_mount(
    listing: Sequence[File], source_name: str, read: ReadFile, use: EngineUse
) -> list[File]:
    """Chooses the files of a further source. Only an adapter or a model is known to have extras."""
    source = ListedFolder.of(_without_folder_markers(listing), source_name, read)
    if not {"adapter_config.json", "config.json"}.intersection(source.files):
        return _with_requested(source, without_redundant(list(source.files.values())), use, "")
    paths = _whole_folder(source)
    return _with_requested(source, [source.files[path] for path in paths], use, "")


def _without_folder_markers(listing: Sequence[File]) -> list[File]:
    """Drops the empty objects with which some tools stand for a folder of the same name."""
    folders = {file.path.rpartition("/")[0] for file in listing}
    for folder in list(folders):
        while folder := folder.rpartition("/")[0]:
            folders.add(folder)
    return [file for file in listing if file.size or file.path not in folders]


def _find_model(source: ListedFolder, use: EngineUse) -> str:
    """Returns the path of the model's folder or GGUF file. Raises `BadInput` if there is none."""
    path = use.model_path or _only_folder_of_archive(source)
    if path in source.files:
        if not is_gguf(path):
            raise BadInput(f"{path} in {source.name} is a file; name its folder, or a GGUF file")
        return path
    folder = source.under(path)
    if not folder.files:
        choices = {*map(posixpath.dirname, source.files), *filter(is_gguf, source.files)}
        hint = (
            f"did you mean {similar}?" if (similar := closest(path, choices)) else "check --model"
        )
        raise BadInput(f"{source.name} has nothing at {path}; {hint}")
    if "gguf" not in (use.load_format, flag_value(use.args, "quantization", "q")) and (
        has_checkpoint(folder) or has_own_layout(folder.read_object("config.json"), use)
    ):
        return path
    return folder.prefix + gguf if (gguf := only_gguf(folder)) else path


def _only_folder_of_archive(source: ListedFolder) -> str:
    """Returns the folder that holds all of an archive, which no address could name, or else ""."""
    tops = {path.partition("/")[0] for path in source.files if not is_leftover(path)}
    is_one_folder = len(tops) == 1 and tops.isdisjoint(source.files)
    return tops.pop() if is_one_folder and is_archive(source.name) else ""


def _folder_files(folder: ListedFolder, use: EngineUse) -> tuple[list[str], int]:
    """Returns the files of a model that is a folder, and the size of its checkpoint."""
    config = folder.read_object("config.json")
    if has_own_layout(config, use):
        return _whole_folder(folder), weight_bytes(folder.as_listing())
    weights = checkpoint_files(folder, config, use)
    require_content(folder, weights)
    size = sum(folder.files[path].size for path in weights if not path.endswith(".json"))
    return [*weights, *small_files(folder), *further_parts(folder, use)], size


def _whole_folder(folder: ListedFolder) -> list[str]:
    """Returns all but the leftovers of a folder, of which only the usual weights are checked."""
    paths = all_but_leftovers(folder)
    require_content(folder, {"adapter_model.safetensors", "model.safetensors"}.intersection(paths))
    return paths


def _with_requested(
    source: ListedFolder, chosen: Iterable[File], use: EngineUse, model_prefix: str
) -> list[File]:
    """Adds the files that flags, variables and patterns name, and checks the paths of all."""
    files = {*chosen, *matching(source.files.values(), use.include)}
    for path in named_paths([*use.args, *use.variables], use.roots, source.files):
        if path in source.files:
            files.add(source.files[path])
            continue
        folder = source.under(path)
        # A folder that holds the model is named for something else, such as its tokenizer.
        holds_model = model_prefix.startswith(folder.prefix)
        paths = small_files(folder) if holds_model else _whole_folder(folder)
        files.update(folder.files[name] for name in paths)
    require_safe_paths({file.path for file in files}, source.name)
    return sorted(files)
