"""Which of a source's files to fetch, and whether they make a model."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from headrace_core.errors import BadInput
from serve.weights.source import File

# Other encodings of weights that a folder also has as safetensors or as PyTorch files.
_PYTORCH = re.compile(r"(pytorch_model|adapter_model)[^/]*\.bin(\.index\.json)?")
_SAFETENSORS = re.compile(r"(.*/)?(pytorch_|adapter_)?model[^/]*\.safetensors")
_FOREIGN = re.compile(
    r"(tf_model[^/]*\.h5|flax_model[^/]*\.msgpack)(\.index\.json)?|rust_model\.ot|[^/]*\.tflite"
    r"|[^/]*\.onnx(_data)?|(onnx|openvino|coreml)/.*|(original/)?consolidated[^/]*\.pth"
)
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".gguf")


def select_files(listed: Sequence[File], source: str) -> list[File]:
    """Everything but redundant weights. Refuses a listing that cannot be written safely."""
    paths = {file.path for file in listed}
    for path in paths:
        if "\0" in path or any(part in ("", ".", "..") for part in path.split("/")):
            raise BadInput(
                f"{source} holds the key {path!r}, which is no safe file name; remove or rename it"
            )
        if clash := paths.intersection(map(str, PurePosixPath(path).parents)):
            raise BadInput(f"{source} holds {clash.pop()!r} both as a file and as a folder")
    safetensors = {_family(path) for path in paths if _SAFETENSORS.fullmatch(path)}
    loadable = any(_PYTORCH.fullmatch(p) for p in paths) or _family("model") in safetensors

    def redundant(path: str) -> bool:
        if _PYTORCH.fullmatch(PurePosixPath(path).name):
            return _family(path) in safetensors
        return loadable and _FOREIGN.fullmatch(path) is not None

    return sorted(file for file in listed if not redundant(file.path))


def _family(path: str) -> tuple[str, bool]:
    """Files of one family hold the same weights: an adapter does not replace its base model."""
    folder, _, name = path.rpartition("/")
    return folder, name.startswith("adapter_model")


def files_under(files: Sequence[File], folder: str) -> list[File]:
    inside = (file for file in files if file.path.startswith(f"{folder}/"))
    return [replace(file, path=file.path[len(folder) + 1 :]) for file in inside]


def weight_bytes(files: Sequence[File]) -> int:
    """The least memory that loading takes."""
    top = [file for file in files if "/" not in file.path]
    for kind in (r"model.*\.safetensors", r".*\.safetensors", r"pytorch_model.*\.bin"):
        if size := sum(file.size for file in top if re.fullmatch(kind, file.path)):
            return size
    return 0


def require_model(files: Sequence[File], source: str) -> None:
    top = [file.path for file in files if "/" not in file.path]
    if not {"config.json", "params.json"}.intersection(top):
        nested = [file.path for file in files if file.path.endswith("/config.json")]
        hint = f"; did you mean its folder {nested[0].rpartition('/')[0]}/?" if nested else ""
        raise BadInput(f"{source} is not a Hugging Face model: it has no config.json{hint}")
    if not any(path.endswith(_WEIGHT_SUFFIXES) for path in top):
        raise BadInput(f"{source} is not a Hugging Face model: it has no .safetensors or .bin file")
