"""What is done to a running system. Each fault returns once the system is over it."""

import random
import signal
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import psutil

from benchmarks.chaos.clients import MOST_USERS, Users
from tests.testbed.product import Up, manifest, write


def write_manifest(file: Path, uri: str, most: int = 3) -> Path:
    return write(file, manifest(uri=uri, minReplicas=2, maxReplicas=most, scaleTarget=8))


class Faults:
    def __init__(
        self,
        system: Up,
        users: Users,
        file: Path,
        uris: list[str],
        s3: ExitStack,
        open_s3: Callable[[], AbstractContextManager[Any]],
        seed: int,
    ) -> None:
        self._system, self._users, self._file, self._uris = system, users, file, list(uris)
        self._s3, self._open_s3, self._dice = s3, open_s3, random.Random(seed)

    def kill_replica(self) -> None:
        self._until_replaced(self._strike(signal.SIGKILL))

    def freeze_replica(self) -> None:
        self._until_replaced(self._strike(signal.SIGSTOP))

    def scale(self) -> None:
        """Up by the load; and down by the manifest, which drains a replica that has streams."""
        self._users.active = MOST_USERS
        self._system.wait_for(ready=3)
        write_manifest(self._file, self._uris[0], most=2)
        self._system.wait_for(ready=2, draining=0)
        self._users.active = MOST_USERS // 2
        write_manifest(self._file, self._uris[0])

    def roll_out(self) -> None:
        old = {replica["revision"] for replica in self._replicas()}
        self._uris.reverse()
        write_manifest(self._file, self._uris[0])
        self._system.wait_until(
            lambda: not old & {r["revision"] for r in self._replicas()}, "the rollout"
        )

    def restart_gateway(self) -> None:
        old = self.process("gateway")
        old.terminate()
        self._system.wait_until(
            lambda: old not in self._system.processes("headrace gateway"), "its exit"
        )

    def kill_autoscaler(self) -> None:
        """And a replica with it, so the gateway is on its own."""
        replica = self._busy_replica()
        self.process("autoscaler").kill()
        self._system.replica_process(replica).kill()
        self._until_replaced(replica)

    def take_s3_away(self) -> None:
        """And a replica with it, whose successor must start from the cache."""
        self._s3.close()
        self.kill_replica()
        self._s3.enter_context(self._open_s3())

    def process(self, part: str) -> psutil.Process:
        found = self._system.wait_until(lambda: self._system.processes(f"headrace {part}"), part)
        return max(found, key=psutil.Process.create_time)

    def settle(self) -> None:
        streams = self._users.streams
        self._system.wait_until(lambda: self._users.streams > streams + 2 * MOST_USERS, "streams")
        self._system.wait_until(lambda: self._system.status()["ready"] >= 2, "two replicas")

    def _replicas(self) -> list[dict[str, Any]]:
        return list(self._system.status()["replicas"])

    def _busy_replica(self) -> dict[str, Any]:
        def busy() -> list[dict[str, Any]]:
            return [r for r in self._replicas() if r["phase"] == "ready" and r["running"]]

        return dict(self._dice.choice(self._system.wait_until(busy, "a busy replica")))

    def _strike(self, number: signal.Signals) -> dict[str, Any]:
        replica = self._busy_replica()
        self._system.replica_process(replica).send_signal(number)
        return replica

    def _until_replaced(self, replica: dict[str, Any]) -> None:
        def replaced() -> bool:
            status = self._system.status()
            return status["ready"] >= 2 and replica["id"] not in (
                r["id"] for r in status["replicas"]
            )

        self._system.wait_until(replaced, f"a successor to {replica['id']}")
