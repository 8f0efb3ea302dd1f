"""Chooses which of a source's files to download, and checks that they make a model."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from headrace_core.errors import BadInput
from serve.weights.source import File

_PYTORCH = re.compile(r"(pytorch_model|adapter_model)[^/]*\.bin(\.index\.json)?")
_SAFETENSORS = re.compile(r"(.*/)?(pytorch_|adapter_)?model[^/]*\.safetensors")
# Formats that no engine needs when the folder also has safetensors or PyTorch files.
_OTHER_FORMATS = re.compile(
    r"(tf_model[^/]*\.h5|flax_model[^/]*\.msgpack)(\.index\.json)?|rust_model\.ot|[^/]*\.tflite"
    r"|[^/]*\.onnx(_data)?|(onnx|openvino|coreml)/.*|(original/)?consolidated[^/]*\.pth"
)
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")


def select_files(listing: Sequence[File], source_name: str) -> list[File]:
    """Returns the files to download: all except second copies of the weights in other formats."""
    paths = {file.path for file in listing}
    _require_safe_paths(paths, source_name)
    in_safetensors = {_weight_set(path) for path in paths if _SAFETENSORS.fullmatch(path)}
    has_pytorch = any(_PYTORCH.fullmatch(path) for path in paths)
    is_loadable = has_pytorch or _weight_set("model.safetensors") in in_safetensors

    def is_redundant(path: str) -> bool:
        if _PYTORCH.fullmatch(PurePosixPath(path).name):
            return _weight_set(path) in in_safetensors
        return is_loadable and _OTHER_FORMATS.fullmatch(path) is not None

    return sorted(file for file in listing if not is_redundant(file.path))


def _require_safe_paths(paths: set[str], source_name: str) -> None:
    """Rejects paths that would lead outside the target folder, or cannot all be created."""
    for path in paths:
        if "\0" in path or any(part in ("", ".", "..") for part in path.split("/")):
            raise BadInput(
                f"{source_name} holds the key {path!r}, which is no safe file name; "
                "remove or rename it"
            )
        if clashes := paths.intersection(map(str, PurePosixPath(path).parents)):
            raise BadInput(f"{source_name} holds {clashes.pop()!r} both as a file and as a folder")


def _weight_set(path: str) -> tuple[str, bool]:
    """Returns a key that is equal for files with the same weights, whatever their format.

    An adapter is a set of its own, since it does not replace the base model beside it.
    """
    folder, _, name = path.rpartition("/")
    return folder, name.startswith("adapter_model")


def files_under(files: Sequence[File], folder: str) -> list[File]:
    """Returns the files inside a folder, with paths relative to it."""
    prefix = f"{folder}/"
    return [
        replace(file, path=file.path.removeprefix(prefix))
        for file in files
        if file.path.startswith(prefix)
    ]


def weight_bytes(files: Sequence[File]) -> int:
    """Returns the size of the checkpoint, which is the least memory that loading it takes."""
    top_level = [file for file in files if "/" not in file.path]
    for pattern in (r"model.*\.safetensors", r".*\.safetensors", r"pytorch_model.*\.bin"):
        if size := sum(file.size for file in top_level if re.fullmatch(pattern, file.path)):
            return size
    return 0


def require_model(files: Sequence[File], source_name: str) -> None:
    """Rejects a listing that lacks a model's config or weights at its top level."""
    top_level = [file.path for file in files if "/" not in file.path]
    if not {"config.json", "params.json"}.intersection(top_level):
        nested = [file.path for file in files if file.path.endswith("/config.json")]
        hint = f"; did you mean its folder {nested[0].rpartition('/')[0]}/?" if nested else ""
        raise BadInput(f"{source_name} is not a Hugging Face model: it has no config.json{hint}")
    if not any(path.endswith(_WEIGHT_SUFFIXES) for path in top_level):
        raise BadInput(
            f"{source_name} is not a Hugging Face model: it has no .safetensors or .bin file"
        )
