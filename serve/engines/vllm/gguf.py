"""Prepares vLLM for a GGUF file, which it loads through a plugin."""

import asyncio
import hashlib
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from headrace_core.errors import HeadraceError
from manifests.parse.command_line import flag_value
from serve.cache_folder import cache_folder

_EXTRACTOR = Path(__file__).with_name("extract_gguf_config.py")
_MAX_METADATA_MIB = 64  # it is at the file's start, and the largest vocabularies take under 20 MiB
_FIND_PLUGIN = "import importlib.util as u; raise SystemExit(not u.find_spec('vllm_gguf_plugin'))"


def require_gguf_plugin(python: str) -> None:
    """Rejects an interpreter of vLLM's that lacks the plugin."""
    if subprocess.run([python, "-P", "-c", _FIND_PLUGIN], capture_output=True).returncode:
        raise HeadraceError(
            f"vLLM needs a plugin for GGUF files: run `{python} -m pip install vllm-gguf-plugin`, "
            "or use the transformers engine"
        )


async def gguf_flags(python: str, model: Path, args: Sequence[str]) -> list[str]:
    """Returns the flags from which the plugin finds the model's config and tokenizer.

    It reads both from `--tokenizer` or from beside the file, and neither from the file itself.
    So where they are in no such place, they are extracted from the file into the cache.
    """
    is_beside = all((model.parent / name).exists() for name in ("config.json", "tokenizer.json"))
    if is_beside or flag_value(args, "tokenizer", "hf-config-path") is not None:
        return []
    # The folder's path enters vLLM's key of what it compiles, so it is the same at every start.
    folder = cache_folder() / "gguf" / await asyncio.to_thread(_metadata_digest, model)
    if not folder.exists():
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
                await _extract(python, model, Path(scratch, "files"))
                Path(scratch, "files").rename(folder)
        except OSError as error:
            if not folder.exists():  # or else another replica was quicker
                raise HeadraceError(f"cannot write to {folder}: {error.strerror}") from None
    return [f"--tokenizer={folder}"]


def _metadata_digest(model: Path) -> str:
    digest = hashlib.sha256()
    with model.open("rb") as file:
        for _ in range(_MAX_METADATA_MIB):
            digest.update(file.read(1 << 20))
    return digest.hexdigest()


async def _extract(python: str, model: Path, folder: Path) -> None:
    process = await asyncio.create_subprocess_exec(
        python, "-P", _EXTRACTOR, model, folder, stderr=subprocess.PIPE
    )
    try:
        _, output = await process.communicate()
    finally:
        if process.returncode is None:  # the replica is stopping
            process.kill()
    if process.returncode:
        cause = output.decode(errors="replace").strip().rpartition("\n")[2][:500]
        raise HeadraceError(
            f"the config and the tokenizer cannot be read from {model.name} ({cause}); "
            "pass --tokenizer with the name or the folder of its base model"
        )
