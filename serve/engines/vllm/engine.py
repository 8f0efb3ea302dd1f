"""The vllm engine."""

import asyncio
import json
import os
import re
import tempfile
from contextlib import suppress
from pathlib import Path

import aiohttp
import orjson

from headrace_core.errors import BadInput, HeadraceError
from headrace_core.gpus import visible_gpus
from manifests.parse.adapters import adapter_paths
from manifests.parse.flags import flag_value
from manifests.parse.vllm_flags import for_vllm
from serve.api.errors import ApiError, no_chat_template
from serve.api.paths import CHAT
from serve.api.request_context import RequestContext
from serve.engines.engine import Activity, EngineSettings, take_delivered
from serve.engines.hardware import require_memory
from serve.engines.vllm.context import require_room
from serve.engines.vllm.failure import explain
from serve.engines.vllm.resume import can_resume, resume
from serve.engines.vllm.start import Starter
from serve.protocol import REFUSED_HEADER, RESUMABLE_HEADER, resumable_after
from serve.upstream import UpstreamDisconnected, UpstreamRefused, relay, upstream_session

_URL = "http://vllm"
_DEFAULT_CAPACITY = 256  # vLLM's own default on all but the largest GPUs
_QUICK = aiohttp.ClientTimeout(total=5)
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
    reads_model = True

    def __init__(self, settings: EngineSettings, executable: str) -> None:
        if os.environ.get("VLLM_API_KEY"):  # its owner believes that this replica is protected
            raise BadInput(
                "VLLM_API_KEY is set, but keys are checked by the gateway, not by replicas; "
                "unset it, and name a Secret in the annotation headrace.dev/api-keys-secret"
            )
        self.notes: list[str] = []
        self.chat = True
        self.adapters = tuple(adapter_paths(settings.args))
        given = flag_value(settings.args, "max-num-seqs") or ""
        self.capacity = int(given) if given.isdigit() else _DEFAULT_CAPACITY
        if not given and settings.max_concurrency:
            self.capacity = settings.max_concurrency
        self._settings, self._executable = settings, executable
        self._folder = tempfile.TemporaryDirectory(prefix="vllm-")
        self._socket = str(Path(self._folder.name, "s"))  # a socket's path holds ~100 bytes
        self._session = upstream_session(self._socket)
        self._starter = Starter(executable, Path(self._folder.name))
        self._activity = Activity(busy=False, progress=0)
        self._healthy, self._had_waiting = True, False

    async def prepare(self) -> None:
        await self._starter.begin_imports()

    def require_fit(self, weight_bytes: int) -> None:
        shrinking = ("quantization", "q", "cpu-offload-gb", "offload-backend")
        if flag_value(self._settings.args, *shrinking) is None:
            # A checkpoint in float32 takes half its size once it is loaded in 16 bits.
            halved = flag_value(self._settings.args, "dtype") not in (None, "auto", "float32")
            share_bytes = weight_bytes // (1 + halved) // max(1, len(self._settings.hosts))
            require_memory(share_bytes, visible_gpus(), self._settings.memory_limit_bytes)

    async def load(self, folder: Path) -> None:
        _require_adapters(self._settings.args)
        given = flag_value(self._settings.args, "chat-template", "tokenizer", "tokenizer-mode")
        self.chat = given is not None or _has_chat_template(folder)
        await self._starter.serve(serve_arguments(folder, self._socket, self._settings))
        while not (models := await self._get("/v1/models")):
            await self._require_alive()
            await asyncio.sleep(0.1)
        self._context_tokens: int = json.loads(models)["data"][0]["max_model_len"]

    async def respond(self, ctx: RequestContext) -> None:
        if not self._healthy:
            raise _down()
        fields = ctx.json()
        if ctx.path == CHAT and not self.chat and "chat_template" not in fields:
            raise no_chat_template()
        try:
            if delivered := take_delivered(ctx, fields):
                return await resume(self._session, _URL, ctx, fields, delivered)
            await require_room(self._session, _URL, ctx, fields, self._context_tokens)
            added = []
            if RESUMABLE_HEADER in ctx.headers and can_resume(ctx.path, fields):
                ctx.body = orjson.dumps(fields | {"return_token_ids": True})
                added.append(resumable_after(0))
            await relay(self._session, _URL, ctx, *added)
        except UpstreamRefused:
            raise _down() from None
        except UpstreamDisconnected:
            raise ApiError(502, "vLLM stopped before it had answered.") from None

    async def activity(self) -> Activity:
        await self._require_alive()
        # When its engine dies, as for lack of memory, vLLM's server answers 500 for some seconds.
        self._healthy = await self._get("/health") is not None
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
        if child := self._starter.child:
            await child.stop(grace_s=10)
        self._folder.cleanup()

    async def _get(self, path: str) -> str | None:
        with suppress(aiohttp.ClientError, TimeoutError):
            async with self._session.get(_URL + path, timeout=_QUICK) as response:
                return await response.text() if response.ok else None
        return None

    async def _require_alive(self) -> None:
        if (child := self._starter.child) and (ending := await child.ending()):
            lines = list(child.lines)
            raise HeadraceError(await asyncio.to_thread(explain, ending, lines, self._executable))


def _down() -> ApiError:
    return ApiError(503, "vLLM is down.", headers={REFUSED_HEADER: "down"})


def serve_arguments(folder: Path, socket: str, settings: EngineSettings) -> list[str]:
    args = ["serve", str(folder), "--uds", socket, "--served-model-name", settings.served_name]
    args.append("--disable-uvicorn-access-log")
    if settings.gpus > 1 and flag_value(settings.args, "tensor-parallel-size", "tp") is None:
        tensor_size = settings.gpus
        for names in (("pipeline-parallel-size", "pp"), ("data-parallel-size", "dp")):
            given = flag_value(settings.args, *names) or ""
            tensor_size //= max(1, int(given)) if given.isdigit() else 1
        args += ["--tensor-parallel-size", str(max(1, tensor_size))]
    if settings.hosts:
        args += ["--distributed-executor-backend=mp", f"--nnodes={len(settings.hosts)}"]
        args += [f"--node-rank={settings.rank}", f"--master-addr={settings.hosts[0]}"]
        args += ["--headless"] * bool(settings.rank)
    return [*args, *for_vllm(settings.args)]


def _require_adapters(args: tuple[str, ...]) -> None:
    """vLLM would find out only after it has loaded the model."""
    for name, path in adapter_paths(args).items():
        if path.startswith("/") and not Path(path, "adapter_config.json").exists():
            raise BadInput(
                f"the adapter {name} has no adapter_config.json; "
                "--lora-modules must name the folder that PEFT saved"
            )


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
