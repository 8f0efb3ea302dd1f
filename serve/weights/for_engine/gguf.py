"""Finds a model that is a GGUF file, or the several files of a split one."""

from headrace_core.errors import BadInput
from manifests.stores.gguf import is_gguf, whole_name
from serve.weights.for_engine.listed_folder import ListedFolder
from serve.weights.for_engine.mistakes import require_all_shards
from serve.weights.for_engine.names import is_leftover
from serve.weights.for_engine.use import EngineUse

_MAX_NAMED = 5


def only_gguf(folder: ListedFolder) -> str | None:
    """Returns the folder's GGUF model, if it has one. Raises `BadInput` if it has several."""
    models: dict[str, str] = {}
    candidates = [path for path in folder.files if not is_leftover(path)]
    if any(path.endswith("/config.json") for path in candidates):  # it is a folder of models
        candidates = folder.glob("*")
    for path in candidates:
        if is_gguf(path) and not _is_projector(path):
            models.setdefault(whole_name(path), path)
    paths = list(models.values())
    if len(paths) > 1:
        listed = ", ".join(paths[:_MAX_NAMED]) + (", ..." if len(paths) > _MAX_NAMED else "")
        raise BadInput(
            f"{folder.name} has {len(paths)} GGUF models ({listed}); end the address with one of "
            f"them, or pass --model=/mnt/models/{folder.prefix}{paths[0]}"
        )
    return paths[0] if paths else None


def gguf_files(folder: ListedFolder, name: str, use: EngineUse) -> list[str]:
    """Returns the files of the GGUF model with this name, the one to give the engine first."""
    parts = [path for path in folder.files if whole_name(path) == whole_name(name)]
    require_all_shards(folder, parts)
    if use.is_vllm:  # it looks for the vision encoder beside the model
        return parts + [path for path in folder.glob("*.gguf") if _is_projector(path)][:1]
    if len(parts) > 1:
        raise BadInput(
            f"{name} in {folder.name} is a split GGUF file, which the transformers engine cannot "
            "read; use the vllm engine, or join it with `llama-gguf-split --merge`"
        )
    return parts


def _is_projector(path: str) -> bool:
    return "mmproj" in path.rpartition("/")[2]
