"""Keeps what was learnt for latency objectives in files, which outlive `headrace up`."""

import json
import logging
import os
from pathlib import Path

from autoscaler.policy.objective.learnt import Learnt
from manifests.names import shorten

log = logging.getLogger(__name__)


class LearntStore:
    """Has a file for each service and engine, since `up --engine` changes no revision."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._known: dict[Path, Learnt | None] = {}

    def load(self, service_key: str, engine: str) -> Learnt | None:
        file = self._file(service_key, engine)
        if file not in self._known:
            try:
                self._known[file] = Learnt.from_json(json.loads(file.read_bytes()))
            except (OSError, ValueError):
                self._known[file] = None
        return self._known[file]

    def save(self, service_key: str, engine: str, learnt: Learnt) -> None:
        file = self._file(service_key, engine)
        self._known[file] = learnt
        temporary = file.with_suffix(f".{os.getpid()}")  # another `up` may have the same service
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            temporary.write_text(json.dumps(learnt.to_json()))
            temporary.replace(file)
        except OSError as error:
            log.warning("%s: its capacity will not outlive a restart: %s", service_key, error)

    def _file(self, service_key: str, engine: str) -> Path:
        return self._folder / f"{shorten(service_key.replace('/', '.'))}.{engine}.json"
