"""Implements the vllm engine: builds vLLM's command line, and proxies requests to its server."""

import asyncio
import json
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import aiohttp

from headrace_core.errors import BadInput
from headrace_core.gpus import visible_gpus
from manifests.parse.adapters import adapter_paths
from manifests.parse.command_line import flag_value
from manifests.parse.kserve_to_vllm import to_vllm_args
from manifests.stores.gguf import is_gguf
from serve.api.errors import ApiError
from serve.api.json_body import JsonBody
from serve.api.paths import TOKENIZE
from serve.api.request_context import RequestContext
from serve.engines.compile_cache import CompileCache
from serve.engines.engine import EngineSettings, EngineStats, pop_delivered
from serve.engines.hardware import require_memory
from serve.engines.relay_timer import RelayTimer
from serve.engines.timings import TimingLog
from serve.engines.vllm.compile_cache import open_cache
from serve.engines.vllm.context_length import require_fits_context
from serve.engines.vllm.gguf import gguf_flags, require_gguf_plugin
from serve.engines.vllm.metrics import (
    exported_metrics,
    parse_kv_cache_tokens,
    parse_load,
    parse_totals,
)
from serve.engines.vllm.process import VllmProcess, interpreter_of
from serve.engines.vllm.resume import can_resume, resume
from serve.protocol import REFUSED_HEADER, RESUMABLE_HEADER, resumable_after
from serve.upstream import UpstreamDisconnected, UpstreamRefused, has_died, relay, upstream_session

_URL = "http://vllm"  # the host is never resolved, since the session uses a Unix socket
_DEFAULT_CAPACITY = 256  # vLLM's own default on all but the largest GPUs
_PROBE_TIMEOUT = aiohttp.ClientTimeout(total=5)
_STARTUP_POLL_S = 0.1
# With one of these, the size of the checkpoint does not tell how much GPU memory it takes.
_MEMORY_SAVING_FLAGS = ("quantization", "q", "cpu-offload-gb", "offload-backend")
_LORA_RANKS = (16, 32, 64, 128, 256, 320, 512)  # what --max-lora-rank takes, from its default on
_MAX_LORAS = 8  # vLLM sets GPU memory aside for each adapter that a batch may have


class VllmEngine:
    """Runs vLLM's API server, on a single node or on rank 0 of a gang."""

    name = "vllm"
    needs_weights = True
    needs_hf_model = True

    def __init__(self, settings: EngineSettings, executable: str) -> None:
        self.notes: list[str] = []
        self.chat = True
        self.adapters = tuple(adapter_paths(settings.args))
        self.capacity = _capacity(settings)
        self.context_tokens = self.kv_cache_tokens = 0
        self.timings = TimingLog()
        self._timer = RelayTimer(self.timings)
        self._settings = settings
        self._temp_folder = tempfile.TemporaryDirectory(prefix="vllm-")
        self._socket = str(Path(self._temp_folder.name, "s"))  # a socket's path holds ~100 bytes
        self._session = upstream_session(self._socket)
        self.on_warm_up: Callable[[], None] = lambda: None
        self._process = VllmProcess(
            executable, Path(self._temp_folder.name), lambda: self.on_warm_up()
        )
        self._last_stats = EngineStats(busy=False, progress=0)
        self._healthy = True

    async def prepare(self) -> None:
        await self._process.start_launcher()

    def use_compile_cache(self, weights: str) -> CompileCache:
        process = self._process
        cache, process.variables = open_cache(process.executable, self._settings, weights)
        return cache

    def require_loadable(self, model_path: str, missing_tokenizer: str) -> None:
        python = interpreter_of(Path(self._process.executable))
        if python and is_gguf(model_path):
            require_gguf_plugin(python)
        if python and missing_tokenizer:
            raise BadInput(missing_tokenizer)
        if missing_tokenizer:  # the command is a wrapper, which may add --tokenizer
            self.notes.append(missing_tokenizer)

    def require_fit(self, weight_bytes: int) -> None:
        if flag_value(self._settings.args, *_MEMORY_SAVING_FLAGS) is not None:
            return
        if flag_value(self._settings.args, "dtype") not in ("float32", "float"):
            weight_bytes //= 2  # the checkpoint may be in float32, which vLLM loads in 16 bits
        bytes_per_node = weight_bytes // max(1, len(self._settings.hosts))
        require_memory(bytes_per_node, visible_gpus(), self._settings.memory_limit_bytes)

    async def load(self, folder: Path) -> None:
        _require_adapters(self._settings.args)
        await self._start_server(folder)
        while not (models := await self._get("/v1/models")):
            await self._process.require_alive()
            await asyncio.sleep(_STARTUP_POLL_S)
        self.context_tokens = json.loads(models)["data"][0]["max_model_len"]
        self.chat = await self._can_chat()
        self.kv_cache_tokens = parse_kv_cache_tokens(await self._get("/metrics") or "")

    async def respond(self, ctx: RequestContext) -> None:
        if not self._healthy:
            raise _vllm_down()
        body = await JsonBody.parse(ctx.body if ctx.has_json else b"{}")
        try:
            if delivered := pop_delivered(ctx, body):
                await resume(self._session, _URL, ctx, body, delivered)
                return
            await require_fits_context(self._session, _URL, ctx, body, self.context_tokens)
            response_headers = []
            if RESUMABLE_HEADER in ctx.headers and await can_resume(ctx.path, body):
                ctx.body = body.edit({"return_token_ids": True})
                response_headers.append(resumable_after(0))
            with self._timer.time(
                ctx, {name: body.get(name) for name in ("n", "stream")}
            ) as on_output:
                del body  # it refers to the body as it came, which would then be held twice
                await relay(self._session, _URL, ctx, *response_headers, on_output=on_output)
        except UpstreamRefused:
            raise _vllm_down() from None
        except UpstreamDisconnected:
            raise ApiError(502, "vLLM stopped before it had answered.") from None

    async def stats(self) -> EngineStats:
        await self._process.require_alive()
        # When its engine core dies, as for lack of memory, vLLM answers 500 for some seconds.
        self._healthy = await self._get("/health") is not None
        read_at_s = time.monotonic()
        text = await self._get("/metrics")
        self._timer.report(parse_totals(text or ""), read_at_s)
        if text is None:  # reported as busy, so that the watchdog catches an idle server that hangs
            return self._last_stats._replace(busy=True)
        load = parse_load(text)
        self._last_stats = EngineStats(
            busy=load.running + load.waiting > 0,
            # A prompt's tokens count only with its first token, but its prefill fills the KV cache.
            progress=load.processed_tokens + load.kv_cache_usage,
            waiting=load.waiting,
            # It takes two readings in a row, because every request waits for an instant.
            saturated=load.waiting > 0 and self._last_stats.waiting > 0,
        )
        return self._last_stats

    async def is_alive(self) -> bool:
        return not await has_died(self._session, f"{_URL}/health")

    async def metrics(self) -> bytes:
        return exported_metrics(await self._get("/metrics") or "")

    async def stop(self) -> None:
        await self._session.close()
        await self._process.stop()
        self._temp_folder.cleanup()

    async def _start_server(self, model: Path) -> None:
        args = serve_arguments(model, self._socket, self._settings)
        if model.is_file() and (python := interpreter_of(Path(self._process.executable))):
            args += await gguf_flags(python, model, self._settings.args)
        await self._process.serve(args)

    async def _can_chat(self) -> bool:
        """Asks vLLM to render a chat. It has templates of its own for some models."""
        request = {"messages": [{"role": "user", "content": "Hello"}]}
        with suppress(aiohttp.ClientError, TimeoutError):
            async with self._session.post(
                _URL + TOKENIZE, json=request, timeout=_PROBE_TIMEOUT
            ) as response:
                return response.ok or "chat template" not in await response.text()
        return True

    async def _get(self, path: str) -> str | None:
        """Returns the body of a GET to vLLM, or None if it fails in any way."""
        with suppress(aiohttp.ClientError, TimeoutError):
            async with self._session.get(_URL + path, timeout=_PROBE_TIMEOUT) as response:
                return await response.text() if response.ok else None
        return None


class VllmFollower(VllmEngine):
    """Runs a headless vLLM, which has workers and no API server, on a gang's other ranks."""

    async def load(self, folder: Path) -> None:
        """Starts vLLM without waiting for it: the leader is ready only once this one has joined."""
        await self._start_server(folder)

    async def stats(self) -> EngineStats:
        await self._process.require_alive()
        return EngineStats(busy=False, progress=0)


def serve_arguments(folder: Path, socket: str, settings: EngineSettings) -> list[str]:
    """Returns the arguments of the `vllm` command. The user's flags come last."""
    args = ["serve", str(folder), "--uds", socket, "--served-model-name", settings.served_name]
    args += ["--disable-uvicorn-access-log", "--enable-prompt-tokens-details"]
    args += _lora_limits(settings.args)
    if settings.gpus > 1 and flag_value(settings.args, "tensor-parallel-size", "tp") is None:
        args += ["--tensor-parallel-size", str(_tensor_parallel_size(settings))]
    if settings.hosts:
        args += ["--distributed-executor-backend=mp", f"--nnodes={len(settings.hosts)}"]
        args += [f"--node-rank={settings.rank}", f"--master-addr={settings.hosts[0]}"]
        if settings.rank > 0:
            args.append("--headless")
    return [*args, *to_vllm_args(settings.args)]


def _tensor_parallel_size(settings: EngineSettings) -> int:
    """Returns the size that uses all GPUs, given the pipeline and data parallelism asked for."""
    size = settings.gpus
    for names in (("pipeline-parallel-size", "pp"), ("data-parallel-size", "dp")):
        value = flag_value(settings.args, *names) or ""
        if value.isdigit():
            size //= max(1, int(value))
    return max(1, size)


def _capacity(settings: EngineSettings) -> int:
    """Returns the requests that vLLM runs at once: --max-num-seqs on each data-parallel rank."""
    max_num_seqs = flag_value(settings.args, "max-num-seqs")
    if not max_num_seqs and settings.max_concurrency:
        return settings.max_concurrency
    ranks = flag_value(settings.args, "data-parallel-size", "dp") or ""
    each = int(max_num_seqs) if max_num_seqs and max_num_seqs.isdigit() else _DEFAULT_CAPACITY
    return each * (max(1, int(ranks)) if ranks.isdigit() else 1)


def _lora_limits(args: tuple[str, ...]) -> list[str]:
    """Returns the flags with which the adapters run together, where the user has set none."""
    paths, flags = adapter_paths(args).values(), []
    if len(paths) > 1 and flag_value(args, "max-loras") is None:
        most = flag_value(args, "max-cpu-loras") or ""  # vLLM refuses more than these
        flags.append(f"--max-loras={min(len(paths), int(most) if most.isdigit() else _MAX_LORAS)}")
    rank = max(map(_lora_rank, paths), default=0)
    if rank > _LORA_RANKS[0] and flag_value(args, "max-lora-rank") is None:
        flags.append(f"--max-lora-rank={next((r for r in _LORA_RANKS if r >= rank), rank)}")
    return flags


def _lora_rank(path: str) -> int:
    try:
        config = json.loads(Path(path, "adapter_config.json").read_bytes())
        return int(max([config["r"], *(config.get("rank_pattern") or {}).values()]))
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return 0  # it is on the Hub, or vLLM says what is wrong with it


def _vllm_down() -> ApiError:
    return ApiError(503, "vLLM is down.", headers={REFUSED_HEADER: "down"})


def _require_adapters(args: tuple[str, ...]) -> None:
    """Rejects a folder that is no LoRA adapter. vLLM would notice only after loading the model."""
    for name, path in adapter_paths(args).items():
        if path.startswith("/") and not Path(path, "adapter_config.json").exists():
            raise BadInput(
                f"the adapter {name} has no adapter_config.json; "
                "--lora-modules must name the folder that PEFT saved"
            )
