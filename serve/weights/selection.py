"""Chooses the files to download when no engine is known, and checks that they make a model."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import PurePosixPath

from headrace_core.errors import BadInput
from headrace_core.units import format_bytes
from manifests.stores.gguf import is_gguf
from serve.weights.source import File, total_bytes

INCLUDE_VARIABLE = "HEADRACE_WEIGHTS_INCLUDE"
_PYTORCH = re.compile(r"(pytorch_model|adapter_model)[^/]*\.bin(\.index\.json)?")
_SAFETENSORS = re.compile(r"(.*/)?(pytorch_|adapter_)?model[^/]*\.safetensors")
# Formats that no engine needs when the folder also has safetensors or PyTorch files.
_OTHER_FORMATS = re.compile(
    r"(tf_model[^/]*\.h5|flax_model[^/]*\.msgpack)(\.index\.json)?|rust_model\.ot|[^/]*\.tflite"
    r"|[^/]*\.onnx(_data)?|(onnx|openvino|coreml)/.*|(original/)?consolidated[^/]*\.pth"
)
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
# What a folder without a loadable model may hold instead, each with the fix.
_FIX_BY_NEAR_MISS = {
    r"adapter_config\.json": "it is a LoRA adapter, so serve its base model with --lora-modules",
    r".*\.(incomplete|part|partial|aria2|crdownload)": "{} is an unfinished download; finish it",
    r".*\.(safetensors|bin)\.dvc": "{} is a DVC pointer; run `dvc pull`",
    r".*\.(tar|tgz|tar\.\w+|zip)": "{} is an archive; unpack it there",
    r".*\.(onnx|h5|msgpack|ckpt|nemo|pth)": "{} is for another runtime; convert it to safetensors",
}
_MAX_NAMED = 5


def select_files(
    listing: Sequence[File], source_name: str, include: Sequence[str] = ()
) -> list[File]:
    """Returns all files except second copies of the weights that no pattern asks for."""
    require_safe_paths({file.path for file in listing}, source_name)
    return sorted({*without_redundant(listing), *matching(listing, include)})


def without_redundant(listing: Sequence[File]) -> list[File]:
    """Drops the copies of the weights in formats that no engine prefers."""
    paths = {file.path for file in listing}
    in_safetensors = {_weight_set(path) for path in paths if _SAFETENSORS.fullmatch(path)}
    has_pytorch = any(_PYTORCH.fullmatch(path) for path in paths)
    is_loadable = has_pytorch or _weight_set("model.safetensors") in in_safetensors

    def is_redundant(path: str) -> bool:
        if _PYTORCH.fullmatch(PurePosixPath(path).name):
            return _weight_set(path) in in_safetensors
        return is_loadable and _OTHER_FORMATS.fullmatch(path) is not None

    return sorted(file for file in listing if not is_redundant(file.path))


def require_safe_paths(paths: set[str], source_name: str) -> None:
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


def is_archive(name: str) -> bool:
    return name.endswith((".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".zip"))


def include_patterns() -> tuple[str, ...]:
    """Returns the patterns of the files that the environment asks for in any case."""
    patterns = os.environ.get(INCLUDE_VARIABLE, "").split(",")
    return tuple(filter(None, map(str.strip, patterns)))


def matching(files: Iterable[File], patterns: Sequence[str]) -> list[File]:
    """Returns the files that match a shell pattern, or lie in a folder that does."""
    in_folders = [f"{pattern.rstrip('/')}/*" for pattern in patterns]
    return [
        file
        for file in files
        if any(fnmatchcase(file.path, pattern) for pattern in (*patterns, *in_folders))
    ]


def describe_left_out(files: Sequence[File]) -> str:
    """Says how much was left out, and names the largest files and folders of it."""
    sizes: Counter[str] = Counter()
    for file in files:
        name, slash, _ = file.path.partition("/")
        sizes[name + slash] += file.size
    names = ", ".join(name for name, _ in sizes.most_common(_MAX_NAMED))
    if len(sizes) > _MAX_NAMED:
        names += f" and {len(sizes) - _MAX_NAMED} more"
    count = "1 file" if len(files) == 1 else f"{len(files)} files"
    return f"{count}, {format_bytes(total_bytes(files))}: {names}"


def weight_bytes(files: Sequence[File]) -> int:
    """Returns the size of the checkpoint, which is the least memory that loading it takes."""
    top_level = [file for file in files if "/" not in file.path]
    for pattern in (r"model.*\.safetensors", r".*\.safetensors", r"pytorch_model.*\.bin"):
        if size := sum(file.size for file in top_level if re.fullmatch(pattern, file.path)):
            return size
    return 0


def require_model(files: Sequence[File], source_name: str) -> None:
    """Rejects a listing that has neither a GGUF file nor a config and weights at its top level."""
    top_level = [file.path for file in files if "/" not in file.path]
    has_nested_model = any(file.path.endswith("/config.json") for file in files)
    if any(map(is_gguf, top_level if has_nested_model else (file.path for file in files))):
        return
    if not {"config.json", "params.json"}.intersection(top_level):
        lack = "config.json"
    elif not any(path.endswith(_WEIGHT_SUFFIXES) for path in top_level):
        lack = ".safetensors or .bin file"
    else:
        return
    hint = _hint([file.path for file in files])
    raise BadInput(f"{source_name} is not a Hugging Face model: it has no {lack}{hint}")


def _hint(paths: Sequence[str]) -> str:
    """Says what to do about a folder that is no model, if its files show that."""
    with_weights = {path.rpartition("/")[0] for path in paths if path.endswith(_WEIGHT_SUFFIXES)}
    nested = [path.rpartition("/")[0] for path in paths if path.endswith("/config.json")]
    if nested and "adapter_config.json" not in paths:
        # Of a trainer's checkpoints, this is the last.
        folder = max(nested, key=lambda folder: (folder in with_weights, len(folder), folder))
        return f"; did you mean its folder {folder}/?"
    for pattern, fix in _FIX_BY_NEAR_MISS.items():
        for path in paths:
            if "/" not in path and re.fullmatch(pattern, path):
                return f"; {fix.format(path)}"
    return ""
