"""No model: filler words at the pace of a latency profile, for rehearsing scaling."""

import asyncio
import time
import zlib
from pathlib import Path
from typing import Any

from manifests.parse.flags import flag_value
from serve.engines.engine import EngineSettings
from serve.engines.native.engine import NativeEngine
from serve.engines.native.request import ChatRequest
from serve.engines.native.schedule import Limits
from serve.engines.native.sequence import Sequence, Token, Work
from serve.engines.profile import LatencyProfile, read_profile

_WORDS = (
    "water",
    "runs",
    "down",
    "the",
    "race",
    "to",
    "turn",
    "a",
    "wheel",
    "and",
    "mill",
    "grain",
)
_IDS = {word: index for index, word in enumerate(_WORDS)}


class SyntheticEngine(NativeEngine):
    name = "synthetic"
    needs_weights = False
    flags = ("profile", "max-model-len", "max-num-seqs", "enable-lora", "lora-modules")

    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings)
        profile = read_profile(flag_value(settings.args, "profile") or "{}")
        given = {
            "context_tokens": self.count_flag("max-model-len"),
            "max_sequences": self.count_flag("max-num-seqs") or settings.max_concurrency,
        }
        self._profile = profile.model_copy(update={k: v for k, v in given.items() if v})

    async def prepare(self) -> None:
        await asyncio.sleep(self._profile.start_s)

    def require_fit(self, weight_bytes: int) -> None:
        """Anything fits, since nothing is loaded."""

    def build_model(self, folder: Path) -> "FillerModel":
        return FillerModel(self._profile)


class FillerModel:
    """A word is a token, and the next word is a hash of all before it."""

    vocabulary_size = 1 << 20
    default_answer_tokens = 128
    end_tokens: frozenset[int] = frozenset()
    chat = True

    def __init__(self, profile: LatencyProfile) -> None:
        self.limits = Limits(
            profile.max_sequences, profile.prompt_tokens_per_step, profile.memory_tokens
        )
        self.context_tokens = min(profile.context_tokens, profile.memory_tokens)
        self.sampling_defaults: dict[str, Any] = {}
        self._profile = profile
        self._due_s = 0.0

    def encode(self, text: str) -> list[int]:
        size = self.vocabulary_size
        return [_IDS.get(word, zlib.crc32(word.encode()) % size) for word in text.split()]

    def encode_chat(self, request: ChatRequest) -> list[int]:
        turns = [f"{message.role}: {message.content}" for message in request.messages]
        return self.encode(" ".join(turns) + (" assistant:" * request.add_generation_prompt))

    def decode(self, tokens: list[int]) -> str:
        return "".join(" " + _WORDS[token % len(_WORDS)] for token in tokens)

    def spell(self, token: int) -> bytes:
        return self.decode([token]).encode()

    def prefix_memory(self, lender: Sequence, length: int) -> None:
        """Every prompt takes its full time, as it does in the simulator."""

    def step(self, work: list[Work]) -> list[Token | None]:
        prompt_tokens = sum(item.length for item in work if item.length > 1)
        step_s = self._profile.step_time_s(len(work), prompt_tokens)
        # Steps follow a schedule, so the time spent between them does not slow the pace.
        now_s = time.monotonic()
        self._due_s = (self._due_s if now_s - self._due_s < step_s else now_s) + step_s
        tokens = [self._advance(item) for item in work]
        time.sleep(max(0.0, self._due_s - time.monotonic()))
        return tokens

    def _advance(self, item: Work) -> Token | None:
        sequence = item.sequence
        state = sequence.memory or 0
        for token in sequence.tokens[sequence.computed : sequence.computed + item.length]:
            state = zlib.crc32(token.to_bytes(4), state)
        sequence.memory = state
        return Token(state % len(_WORDS)) if item.yields_token else None
