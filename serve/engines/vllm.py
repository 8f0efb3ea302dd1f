"""The official vLLM as a child process on a Unix socket, with its API relayed."""

import asyncio
import json
import os
import re
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

import aiohttp

from manifests.errors import HeadraceError
from manifests.flags import flag_value
from serve.engines.child import Child
from serve.engines.engine import Activity, EngineSettings
from serve.engines.hardware import nvidia_smi, require_memory, visible_gpus
from serve.errors import ApiError
from serve.exchange import CHAT, Exchange
from serve.relay import BrokeOff, NotTaken, relay, relay_session

_URL = "http://vllm"
_DEFAULT_CAPACITY = 256  # vLLM's own default on all but the largest GPUs
_QUICK = aiohttp.ClientTimeout(total=5)
_LAST_LINES = 12
# These of vLLM's metrics also appear under the names that our own engines use.
_COMMON_METRICS = {
    "prompt_tokens": "prompt_tokens",
    "generation_tokens": "generated_tokens",
    "time_to_first_token_seconds": "time_to_first_token_seconds",
    "inter_token_latency_seconds": "time_per_token_seconds",
}
_COMMON_LINE = re.compile(rf"^(# \w+ )?vllm:({'|'.join(_COMMON_METRICS)})(.*\n)", re.M)


class VllmEngine:
    name = "vllm"
    needs_weights = True

    def __init__(self, settings: EngineSettings, executable: str) -> None:
        self.notes: list[str] = []
        self.chat = True
        given = flag_value(settings.args, "max-num-seqs") or ""
        self.capacity = int(given) if given.isdigit() else _DEFAULT_CAPACITY
        if not given and settings.max_concurrency:
            self.capacity = settings.max_concurrency
        self._settings, self._executable = settings, executable
        self._folder = tempfile.TemporaryDirectory(prefix="vllm-")
        self._socket = str(Path(self._folder.name, "s"))  # a socket's path holds ~100 bytes
        self._session = relay_session(self._socket)
        self._child: Child | None = None
        self._activity = Activity(busy=False, progress=0)
        self._had_waiting = False

    async def prepare(self) -> None:
        pass

    def require_fit(self, weight_bytes: int) -> None:
        shrinking = ("quantization", "q", "cpu-offload-gb", "offload-backend", "dtype")
        if flag_value(self._settings.args, *shrinking) is None:
            require_memory(weight_bytes, visible_gpus(), self._settings.memory_limit_bytes)

    async def load(self, folder: Path) -> None:
        given = flag_value(self._settings.args, "chat-template", "tokenizer", "tokenizer-mode")
        self.chat = given is not None or _has_chat_template(folder)
        command = [self._executable, *serve_arguments(folder, self._socket, self._settings)]
        quiet = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
        self._child = await Child.start(command, quiet | dict(os.environ))
        while await self._get("/health") is None:
            await self._require_alive()
            await asyncio.sleep(0.2)

    async def respond(self, exchange: Exchange) -> None:
        if exchange.path == CHAT and not self.chat and "chat_template" not in exchange.json():
            raise ApiError(400, "This model has no chat template; use /v1/completions.")
        try:
            await relay(self._session, _URL, exchange, {})
        except (NotTaken, BrokeOff):
            raise ApiError(502, "vLLM stopped before it had answered.") from None

    async def activity(self) -> Activity:
        await self._require_alive()
        text = await self._get("/metrics")
        if text is None:  # a server that does not answer is hung, with work or without
            return self._activity._replace(busy=True)
        waiting = _total(text, "num_requests_waiting")
        self._activity = Activity(
            busy=waiting + _total(text, "num_requests_running") > 0,
            progress=_total(text, "generation_tokens_total") + _total(text, "prompt_tokens_total"),
            waiting=int(waiting),
            # Seen twice, because every request waits for an instant.
            saturated=bool(waiting) and self._had_waiting,
        )
        self._had_waiting = bool(waiting)
        return self._activity

    async def metrics(self) -> bytes:
        text = await self._get("/metrics") or ""
        own = re.findall(r"^(?:# \w+ )?vllm:.*\n", text, re.M)
        common = (
            f"{comment}headrace_replica_{_COMMON_METRICS[name]}{rest}"
            for comment, name, rest in _COMMON_LINE.findall(text)
            if not rest.startswith("_") or re.match("_(total|bucket|count|sum)[ {]", rest)
        )
        return "".join([*own, *common]).encode()

    async def stop(self) -> None:
        await self._session.close()
        if self._child:
            await self._child.stop(grace_s=10)
        self._folder.cleanup()

    async def _get(self, path: str) -> str | None:
        with suppress(aiohttp.ClientError, TimeoutError):
            async with self._session.get(_URL + path, timeout=_QUICK) as response:
                return await response.text() if response.ok else None
        return None

    async def _require_alive(self) -> None:
        if self._child and (ending := await self._child.ending()):
            lines = list(self._child.lines)
            cause = await asyncio.to_thread(_driver_fault, lines, self._executable)
            shown = "\n".join([*_root_cause(lines[:-_LAST_LINES]), *lines[-_LAST_LINES:]])
            raise HeadraceError(f"vLLM {ending}{cause}. Its last lines:\n{shown}")


def serve_arguments(folder: Path, socket: str, settings: EngineSettings) -> list[str]:
    args = ["serve", str(folder), "--uds", socket, "--served-model-name", settings.served_name]
    args.append("--disable-uvicorn-access-log")
    if settings.gpus > 1 and flag_value(settings.args, "tensor-parallel-size", "tp") is None:
        tensor_size = settings.gpus
        for names in (("pipeline-parallel-size", "pp"), ("data-parallel-size", "dp")):
            given = flag_value(settings.args, *names) or ""
            tensor_size //= max(1, int(given)) if given.isdigit() else 1
        args += ["--tensor-parallel-size", str(max(1, tensor_size))]
    return [*args, *settings.args]


def _total(text: str, metric: str) -> float:
    return sum(map(float, re.findall(rf"^vllm:{metric}\{{.*\}} (\S+)$", text, re.M)))


def _has_chat_template(folder: Path) -> bool:
    if any(folder.glob("chat_template.*")) or (folder / "tekken.json").exists():
        return True
    try:
        return bool(
            json.loads((folder / "tokenizer_config.json").read_bytes()).get("chat_template")
        )
    except (OSError, ValueError):
        return True  # vLLM may know better


def _root_cause(lines: Iterable[str]) -> list[str]:
    """vLLM's last words are often only "see root cause above"."""
    return [line for line in lines if re.search(r"\b\w+Error: ", line)][:1]


def _driver_fault(lines: Sequence[str], executable: str) -> str:
    old_driver = "driver on your system is too old|driver version is insufficient|Error 80[34]"
    if not any(re.search(old_driver, line) for line in lines):
        return ""
    driver = re.search(r"Driver Version: ([\d.]+) +CUDA Version: ([\d.]+)", nvidia_smi())
    has = f" {driver[1]}, which supports CUDA {driver[2]}," if driver else ""
    return f": the NVIDIA driver{has} is too old for this vLLM's CUDA {_cuda_version(executable)}"


def _cuda_version(executable: str) -> str:
    for file in Path(executable).resolve().parent.parent.glob("lib/*/*-packages/torch/version.py"):
        if found := re.search(r"^cuda\b.*'([\d.]+)'", file.read_text(), re.M):
            return found[1]
    return os.environ.get("CUDA_VERSION", "version")
