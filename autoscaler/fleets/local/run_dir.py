"""The folder that one `headrace up` shares with its autoscaler.

It holds the services, their rollouts and a record of each replica, so that a restarted autoscaler
takes over from the one before. Of API keys it holds digests alone, but it has the values of the
Secrets that replicas are given, so only its owner may read it. It is removed when `up` ends.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

from autoscaler.api_keys import Access
from autoscaler.revisions import RolloutHistory
from manifests.names import shorten
from manifests.spec import ServiceSpec


@dataclass
class ReplicaProcess:
    id: str
    service_key: str
    revision: str
    url: str
    gpus: list[str]
    pid: int
    born_s: float  # with the pid, this tells the process from a later one of the same number
    spawned_s: float
    start_s: float | None = None
    kill_at_s: float | None = None  # set once it drains
    drain_s: float = 0


@dataclass(frozen=True)
class Rollout:
    history: RolloutHistory = field(default_factory=RolloutHistory)
    versions: dict[str, ServiceSpec] = field(
        default_factory=dict
    )  # by revision, to start them from


class LocalService(NamedTuple):
    service: ServiceSpec
    access: Access


_SERVICES = TypeAdapter(list[LocalService])
_ROLLOUTS = TypeAdapter(dict[str, Rollout])
_RECORDS = TypeAdapter(list[ReplicaProcess])


class RunDir:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._services: tuple[bytes, list[LocalService]] = b"", []

    def services(self) -> list[LocalService]:
        text = (self.path / "services.json").read_bytes()
        if text != self._services[0]:
            self._services = text, _SERVICES.validate_json(text)
        return self._services[1]

    def save_services(self, services: list[LocalService]) -> None:
        self._write("services.json", _SERVICES.dump_json(services))

    def records(self) -> list[ReplicaProcess]:
        file = self.path / "replicas.json"
        return _RECORDS.validate_json(file.read_bytes()) if file.exists() else []

    def save_records(self, records: list[ReplicaProcess]) -> None:
        self._write("replicas.json", _RECORDS.dump_json(records))

    def rollouts(self) -> dict[str, Rollout]:
        file = self.path / "rollouts.json"
        return _ROLLOUTS.validate_json(file.read_bytes()) if file.exists() else {}

    def save_rollouts(self, rollouts: dict[str, Rollout]) -> None:
        self._write("rollouts.json", _ROLLOUTS.dump_json(rollouts))

    def gateways(self) -> list[str]:
        """Their admin URLs."""
        return (self.path / "gateways").read_text().split()

    def save_gateways(self, urls: list[str]) -> None:
        self._write("gateways", "\n".join(urls).encode())

    def log_file(self, replica_id: str) -> Path:
        return self.path / f"{replica_id}.log"

    def failed_log_file(self, service_key: str) -> Path:
        """That of the service's last replica to end unasked."""
        return self.path / f"{shorten(service_key.replace('/', '.'))}.failed"

    def mounts_folder(self, replica_id: str) -> Path:
        return self.path / f"{replica_id}.mounts"

    def cause_file(self, replica_id: str) -> Path:
        return self.path / f"{replica_id}.cause"

    def hold_file(self, replica_id: str) -> Path:
        return self.path / f"{replica_id}.hold"

    def hold_files(self) -> list[Path]:
        return list(self.path.glob("*.hold"))

    def _write(self, name: str, data: bytes) -> None:
        draft = self.path / f"{name}.new"
        draft.touch(0o600)
        draft.write_bytes(data)
        draft.replace(self.path / name)
