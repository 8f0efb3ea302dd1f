"""Reads the transformers engine's flags, and loads its model.

torch takes seconds to import, so it is imported only on a thread, while the replica answers probes.
"""

import asyncio
import gc
from pathlib import Path

from headrace_core.errors import BadInput, HeadraceError
from headrace_core.gpus import visible_gpus
from manifests.parse.command_line import flag_value
from serve.engines.engine import EngineSettings
from serve.engines.hardware import require_memory
from serve.engines.native.engine import NativeEngine
from serve.engines.native.model import TextModel
from serve.engines.transformers.task import choose_task

_DTYPES = {  # from vLLM's names to torch's
    "half": "float16",
    "float": "float32",
    "auto": "auto",
    "float16": "float16",
    "bfloat16": "bfloat16",
    "float32": "float32",
}
_DEFAULT_MAX_SEQUENCES = 32
_TOOL_FLAGS = ("enable-auto-tool-choice", "tool-call-parser")


class TransformersEngine(NativeEngine):
    """Serves a Hugging Face model on the CPU or on one GPU."""

    name = "transformers"
    needs_weights = True
    supported_flags = (
        "dtype",
        "device",
        "max-model-len",
        "max-num-seqs",
        "max-num-batched-tokens",
        "chat-template",
        "trust-remote-code",
        "task",
        "runner",
        "convert",
        *_TOOL_FLAGS,
    )

    def __init__(self, settings: EngineSettings) -> None:
        super().__init__(settings)
        dtype = flag_value(settings.args, "dtype") or "auto"
        if dtype not in _DTYPES:
            raise BadInput(f"--dtype must be one of {', '.join(_DTYPES)}")
        self._dtype = _DTYPES[dtype]
        self._device = flag_value(settings.args, "device") or "auto"
        if self._device not in ("auto", "cpu", "cuda", "mps"):
            raise BadInput("--device must be one of auto, cpu, cuda, mps")
        self._max_sequences = self.int_flag("max-num-seqs") or settings.max_concurrency
        self._context_tokens = self.int_flag("max-model-len")
        self._prefill_budget_tokens = self.int_flag("max-num-batched-tokens")
        if settings.gpus > 1:
            self.notes.append(f"the transformers engine uses one of its {settings.gpus} GPUs")

    async def prepare(self) -> None:
        def import_and_warm_up() -> None:
            from serve.engines.transformers.load import warm_up

            warm_up()

        await asyncio.to_thread(import_and_warm_up)

    async def load(self, folder: Path) -> None:
        await super().load(folder)
        # A full collection would walk all of torch's objects, and hold every stream meanwhile.
        gc.freeze()

    def require_fit(self, weight_bytes: int) -> None:
        gpus = [] if self._device == "cpu" else visible_gpus()[:1]
        require_memory(weight_bytes, gpus, self.settings.memory_limit_bytes)

    def build_model(self, folder: Path) -> TextModel:
        from serve.engines.transformers.load import ModelOptions, load_embedding_model, load_model

        options = ModelOptions(
            dtype=self._dtype,
            device="cuda" if self.settings.gpus and self._device == "auto" else self._device,
            max_sequences=self._max_sequences or _DEFAULT_MAX_SEQUENCES,
            context_tokens=self._context_tokens,
            prefill_budget_tokens=self._prefill_budget_tokens,
            memory_limit_bytes=self.settings.memory_limit_bytes,
            chat_template=flag_value(self.settings.args, "chat-template"),
            trust_remote_code=flag_value(self.settings.args, "trust-remote-code") in ("", "true"),
        )
        try:
            if choose_task(folder, self.settings.args) == "embed":
                return load_embedding_model(folder, options)
            model = load_model(folder, options)
        except HeadraceError:
            raise
        except Exception as error:  # transformers has no one type for a model that it cannot read
            cause = str(error).strip().partition("\n\n")[0][:500]
            raise HeadraceError(
                f"the model cannot be loaded: {type(error).__name__}: {cause}"
            ) from None
        if not model.call_format and flag_value(self.settings.args, *_TOOL_FLAGS) is not None:
            self.notes.append(
                "the transformers engine finds no tool calls that it can parse in this model's "
                "chat template, so tool_choice auto needs the vllm engine"
            )
        return model
