"""Chooses the files that a replica pulls for its engine, and says what was left out."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from manifests.parse.command_line import flag_value
from manifests.parse.vllm_config import CONFIG_FLAG
from serve.engines.engine import Engine
from serve.weights.fetch import LocalWeights
from serve.weights.for_engine.select import Selection, select_model, select_mount
from serve.weights.for_engine.use import EngineUse
from serve.weights.selection import (
    INCLUDE_VARIABLE,
    describe_left_out,
    select_files,
)
from serve.weights.source import File, ReadFile, Select


class ModelFiles:
    """Selects the files of the model and of each mount. A custom server gets nearly all."""

    def __init__(
        self, engine: Engine, args: Sequence[str], subfolder: str, link_dir: Path | None
    ) -> None:
        self._engine = engine
        self._link_dir = link_dir
        self._use = EngineUse.in_environment(engine.name, args, subfolder)
        self._selection: Selection | None = None

    @property
    def model_path(self) -> str:
        """Returns the folder or GGUF file to load, within the weights that were last selected."""
        return self._selection.model_path if self._selection else self._use.model_path

    def select(self, listing: list[File], source_name: str, read: ReadFile) -> list[File]:
        if not self._engine.needs_hf_model:
            return select_files(listing, source_name, self._use.include)
        self._selection = select_model(listing, source_name, read, self._use_at(self._link_dir))
        return self._selection.files

    def select_for_mount(self, path: Path) -> Select:
        def select(listing: list[File], source_name: str, read: ReadFile) -> list[File]:
            if not self._engine.needs_hf_model:
                return select_files(listing, source_name, self._use.include)
            return select_mount(listing, source_name, read, self._use_at(path))

        return select

    def require_servable(self) -> None:
        """Rejects a selected model that the engine cannot load, or that does not fit in memory."""
        if selection := self._selection:
            self._engine.require_loadable(selection.model_path, selection.missing_tokenizer)
            self._engine.require_fit(selection.weight_bytes)

    def _use_at(self, root: Path | None) -> EngineUse:
        """Returns the use of a source that is linked at `root`, with any `--config` outside it."""
        use = replace(self._use, roots=(str(root),) if root else ())
        config = Path(flag_value(use.args, CONFIG_FLAG) or "")
        if not (root and config.is_relative_to(root)):
            with suppress(OSError):  # it is in a source that is not linked yet, or there is none
                use = use.with_config_file(config.read_bytes())
        return use


def note_on_left_out(weights: LocalWeights) -> str:
    """Names the files that were not fetched, if any. A folder or an image has its own anyway."""
    files = [file for file in weights.left_out if not os.path.lexists(weights.folder / file.path)]
    if not files:
        return ""
    return f"left out {describe_left_out(files)}; {INCLUDE_VARIABLE}=PATTERN fetches any of them"
