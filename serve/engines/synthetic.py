"""Generates filler words at the pace of a latency profile, to test scaling without a model."""

import asyncio
import time
import zlib
from pathlib import Path
from typing import Any

from manifests.parse.command_line import flag_value
from serve.engines.engine import EngineSettings
from serve.engines.native.batcher import SampledToken
from serve.engines.native.engine import NativeEngine
from serve.engines.native.request import ChatRequest
from serve.engines.native.schedule import ScheduledSequence, SchedulerLimits, Sequence
from serve.engines.profile import LatencyProfile, read_profile

_WORDS = "water runs down the race to turn a wheel and mill grain".split()  # noqa: SIM905
_WORD_IDS = {word: index for index, word in enumerate(_WORDS)}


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

    def encode(self, text: str) -> list[int]:
        size = self.vocabulary_size
        words = text.split(maxsplit=self.context_tokens)  # any more are refused anyway
        return [_WORD_IDS.get(word, zlib.crc32(word.encode()) % size) for word in words]

    def encode_chat(self, request: ChatRequest) -> list[int]:
        parts = [f"{message.role}: {message.content}" for message in request.messages]
        if request.add_generation_prompt:
            parts.append("assistant:")
        return self.encode(" ".join(parts))

    def decode(self, tokens: list[int]) -> str:
        return "".join(" " + _WORDS[token % len(_WORDS)] for token in tokens)

    def token_bytes(self, token: int) -> bytes:
        return self.decode([token]).encode()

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
