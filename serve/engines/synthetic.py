"""Generates filler words at the pace of a latency profile, to test scaling without a model."""

import asyncio
import hashlib
import math
import time
import zlib
from array import array
from pathlib import Path
from typing import Any

from manifests.parse.command_line import flag_value
from serve.api.errors import ApiError
from serve.engines.engine import EngineSettings
from serve.engines.native.engine import NativeEngine
from serve.engines.native.model import SampledToken
from serve.engines.native.request import ChatRequest, GenerationRequest
from serve.engines.native.schedule import ScheduledSequence, SchedulerLimits, Sequence
from serve.engines.native.validation import MAX_PROMPT_VALUES
from serve.engines.profile import LatencyProfile, read_profile

_WORDS = "water runs down the race to turn a wheel and mill grain".split()  # noqa: SIM905
_WORD_IDS = {word: index for index, word in enumerate(_WORDS)}
_EMBEDDING_SIZE = 384


class SyntheticEngine(NativeEngine):
    """Runs the real batching loop over a `FillerModel`."""

    name = "synthetic"
    needs_weights = False
    supported_flags = ("profile", "max-model-len", "max-num-seqs", "enable-lora", "lora-modules")

    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings)
        profile = read_profile(flag_value(settings.args, "profile") or "{}")
        overrides = {}
        if context_tokens := self.int_flag("max-model-len"):
            overrides["context_tokens"] = context_tokens
        if max_sequences := self.int_flag("max-num-seqs") or settings.max_concurrency:
            overrides["max_sequences"] = max_sequences
        self._profile = profile.model_copy(update=overrides)

    async def prepare(self) -> None:
        await asyncio.sleep(self._profile.start_s)

    def require_fit(self, weight_bytes: int) -> None:
        """Accepts any size, since nothing is loaded."""

    def build_model(self, folder: Path) -> "FillerModel":
        return FillerModel(self._profile)


class FillerModel:
    """Imitates a language model: a word is a token, and the next is a hash of all before it.

    The running hash takes the place of a sequence's KV cache.
    """

    vocabulary_size = 1 << 20
    default_max_tokens = 128
    stop_token_ids: frozenset[int] = frozenset()
    chat = True
    matryoshka_dimensions = range(1, _EMBEDDING_SIZE + 1)

    def __init__(self, profile: LatencyProfile) -> None:
        self.limits = SchedulerLimits(
            max_sequences=profile.max_sequences,
            prefill_budget_tokens=profile.prompt_tokens_per_step,
            kv_cache_tokens=profile.memory_tokens,
        )
        self.context_tokens = min(profile.context_tokens, profile.memory_tokens)
        self.sampling_defaults: dict[str, Any] = {}
        self._profile = profile
        self._step_end_s = 0.0

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        size = self.vocabulary_size
        # Any more words are refused anyway.
        words = text.split(maxsplit=max(self.context_tokens, MAX_PROMPT_VALUES))
        return [_WORD_IDS.get(word, zlib.crc32(word.encode()) % size) for word in words]

    def encode_chat(self, request: ChatRequest) -> list[int]:
        parts = [tool.function.model_dump_json() for tool in request.tools]
        for message in request.messages:
            parts += [f"{message.role}:", message.content, *message.arguments]
        if request.add_generation_prompt:
            parts.append("assistant:")
        return self.encode(" ".join(parts))

    def decode(self, tokens: list[int], skip_special_tokens: bool = True) -> str:
        return "".join(" " + _WORDS[token % len(_WORDS)] for token in tokens)

    def token_strings(self, tokens: list[int]) -> list[str]:
        return [_WORDS[token % len(_WORDS)] for token in tokens]

    def token_bytes(self, token: int) -> bytes:
        return self.decode([token]).encode()

    def constrain(self, request: GenerationRequest, sequences: list[Sequence]) -> None:
        param = "tool_choice" if request.forced_functions else request.schema_param
        message = (
            f"This {param} asks for JSON, and the synthetic engine writes only filler words; "
            "serve the model with the transformers or the vllm engine."
        )
        raise ApiError(400, message, param=param, code="unsupported_parameter")

    def tool_parser(self, request: ChatRequest) -> None:
        """Returns none, since it answers in words whatever tools it is offered."""

    def embed(self, prompts: list[list[int]], dimensions: int | None) -> list["array[float]"]:
        """Returns unit vectors that are hashes of the prompts, after the time of their prefill."""
        time.sleep(self._profile.step_time_s(len(prompts), sum(map(len, prompts))))
        vectors = []
        for prompt in prompts:
            digest = hashlib.shake_128(array("I", prompt)).digest(dimensions or _EMBEDDING_SIZE)
            values = [byte - 127.5 for byte in digest]
            norm = math.hypot(*values)
            vectors.append(array("f", [value / norm for value in values]))
        return vectors

    def reuse_prefix(self, prefix_source: Sequence, num_tokens: int) -> None:
        """Reuses nothing, so every prompt takes its full prefill time, as in the simulator."""

    def step(self, batch: list[ScheduledSequence]) -> list[SampledToken | None]:
        prefill_tokens = sum(item.num_tokens for item in batch if item.num_tokens > 1)
        step_s = self._profile.step_time_s(len(batch), prefill_tokens)
        # A step is timed from the end of the last one, so the loop's own work between them does
        # not slow the pace. After an idle spell it is timed from now.
        now_s = time.monotonic()
        if now_s - self._step_end_s >= step_s:
            self._step_end_s = now_s
        self._step_end_s += step_s
        tokens = [self._advance(item) for item in batch]
        time.sleep(max(0.0, self._step_end_s - time.monotonic()))
        return tokens

    def _advance(self, item: ScheduledSequence) -> SampledToken | None:
        running_hash = item.sequence.kv_cache or 0
        for token in item.token_ids:
            running_hash = zlib.crc32(token.to_bytes(4), running_hash)
        item.sequence.kv_cache = running_hash
        return SampledToken(running_hash % len(_WORDS)) if item.samples_token else None
