"""Injects faults into a running system. Each one returns once the system has recovered."""

import random
import signal
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any

import psutil

from benchmarks.chaos.clients import MAX_USERS, Users
from tests.testbed.product import Up, manifest, write


def write_manifest(file: Path, uri: str, max_replicas: int = 3) -> Path:
    return write(file, manifest(uri=uri, minReplicas=2, maxReplicas=max_replicas, scaleTarget=8))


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
        self._s3, self._open_s3, self._rng = s3, open_s3, random.Random(seed)

    def kill_replica(self) -> None:
        self._wait_until_replaced(self._signal_busy_replica(signal.SIGKILL))

    def freeze_replica(self) -> None:
        self._wait_until_replaced(self._signal_busy_replica(signal.SIGSTOP))

    def scale(self) -> None:
        """Scales up by load, and down by the manifest, which drains a replica that has streams."""
        self._users.active = MAX_USERS
        self._system.wait_for(ready=3)
        write_manifest(self._file, self._uris[0], max_replicas=2)
        self._system.wait_for(ready=2, draining=0)
        self._users.active = MAX_USERS // 2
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
        """Kills the autoscaler and a replica together, so the gateway must fail over by itself."""
        replica = self._busy_replica()
        self.process("autoscaler").kill()
        self._system.replica_process(replica).kill()
        self._wait_until_replaced(replica)

    def cut_off_s3(self) -> None:
        """Cuts off S3 and kills a replica, whose replacement must start from the weight cache."""
        self._s3.close()
        self.kill_replica()
        self._s3.enter_context(self._open_s3())

    def process(self, command: str) -> psutil.Process:
        """Returns the newest process of the gateway or the autoscaler."""
        processes = self._system.wait_until(
            lambda: self._system.processes(f"headrace {command}"), command
        )
        return max(processes, key=psutil.Process.create_time)

    def settle(self) -> None:
        """Waits until streams are flowing again and two replicas are ready."""
        streams = self._users.streams
        self._system.wait_until(lambda: self._users.streams > streams + 2 * MAX_USERS, "streams")
        self._system.wait_until(lambda: self._system.status()["ready"] >= 2, "two replicas")

    def _replicas(self) -> list[dict[str, Any]]:
        return list(self._system.status()["replicas"])

    def _busy_replica(self) -> dict[str, Any]:
        def busy() -> list[dict[str, Any]]:
            return [r for r in self._replicas() if r["phase"] == "ready" and r["running"]]

        return dict(self._rng.choice(self._system.wait_until(busy, "a busy replica")))

    def _signal_busy_replica(self, number: signal.Signals) -> dict[str, Any]:
        replica = self._busy_replica()
        self._system.replica_process(replica).send_signal(number)
        return replica

    def _wait_until_replaced(self, replica: dict[str, Any]) -> None:
        def replaced() -> bool:
            status = self._system.status()
            ids = [other["id"] for other in status["replicas"]]
            return status["ready"] >= 2 and replica["id"] not in ids

        self._system.wait_until(replaced, f"a replacement for {replica['id']}")
