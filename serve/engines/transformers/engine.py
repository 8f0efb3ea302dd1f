"""The transformers engine."""

import asyncio
import threading
from pathlib import Path

from headrace_core.errors import BadInput, HeadraceError
from headrace_core.gpus import visible_gpus
from manifests.parse.flags import flag_value
from serve.engines.engine import EngineSettings
from serve.engines.hardware import require_memory
from serve.engines.native.engine import NativeEngine
from serve.engines.native.model import LanguageModel

_DTYPES = {"half": "float16", "float": "float32"} | {
    name: name for name in ("auto", "float16", "bfloat16", "float32")
}
_DEFAULT_SEQUENCES = 32
_SPEED_UP_AFTER_S = 1  # the request that a start was for comes first


class TransformersEngine(NativeEngine):
    name = "transformers"
    needs_weights = True
    flags = (
        "dtype",
        "device",
        "max-model-len",
        "max-num-seqs",
        "max-num-batched-tokens",
        "chat-template",
        "trust-remote-code",
    )

    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings)
        self._dtype = _DTYPES.get(flag_value(settings.args, "dtype") or "auto", "")
        if not self._dtype:
            raise BadInput(f"--dtype must be one of {', '.join(_DTYPES)}")
        self._device = flag_value(settings.args, "device") or "auto"
        if self._device not in ("auto", "cpu", "cuda", "mps"):
            raise BadInput("--device must be one of auto, cpu, cuda, mps")
        self._sequences = self.count_flag("max-num-seqs") or settings.max_concurrency
        self._context_tokens = self.count_flag("max-model-len")
        self._prompt_tokens = self.count_flag("max-num-batched-tokens")
        if settings.gpus > 1:
            self.notes.append(f"the transformers engine uses one of its {settings.gpus} GPUs")

    async def prepare(self) -> None:
        def warm_up() -> None:
            from serve.engines.transformers.load import rehearse

            rehearse()

        await asyncio.to_thread(warm_up)

    def require_fit(self, weight_bytes: int) -> None:
        gpus = [] if self._device == "cpu" else visible_gpus()[:1]
        require_memory(weight_bytes, gpus, self.settings.memory_limit_bytes)

    def build_model(self, folder: Path) -> LanguageModel:
        from serve.engines.transformers.load import Options, load_model

        options = Options(
            dtype=self._dtype,
            device="cuda" if self.settings.gpus and self._device == "auto" else self._device,
            sequences=self._sequences or _DEFAULT_SEQUENCES,
            context_tokens=self._context_tokens,
            prompt_tokens=self._prompt_tokens,
            memory_limit_bytes=self.settings.memory_limit_bytes,
            chat_template=flag_value(self.settings.args, "chat-template"),
            trust_remote_code=flag_value(self.settings.args, "trust-remote-code") in ("", "true"),
        )
        try:
            model = load_model(folder, options)
        except HeadraceError:
            raise
        except Exception as error:  # transformers has no one type for a model that it cannot read
            cause = str(error).strip().partition("\n\n")[0][:500]
            raise HeadraceError(
                f"the model cannot be loaded: {type(error).__name__}: {cause}"
            ) from None
        threading.Timer(_SPEED_UP_AFTER_S, model.speed_up).start()
        return model
