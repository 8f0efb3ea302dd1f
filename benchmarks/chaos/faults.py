"""Injects faults into a running `headrace up`. None of them waits for the system to recover."""

import random
import signal
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import Any

import psutil

from benchmarks.chaos.clients import MAX_USERS, Users
from tests.testbed.product import Up, manifest, write

MIN_REPLICAS = 3


def write_manifest(file: Path, uri: str, edit: int = 0, max_replicas: int = 4) -> Path:
    model = {"env": [{"name": "EDIT", "value": str(edit)}]}
    scaling = {"minReplicas": MIN_REPLICAS, "maxReplicas": max_replicas, "scaleTarget": 10}
    return write(file, manifest(uri=uri, model=model, **scaling))


class Faults:
    def __init__(
        self,
        system: Up,
        users: Users,
        file: Path,
        uris: list[str],
        open_s3: Callable[[], AbstractContextManager[Any]],
        s3: ExitStack,
        rng: random.Random,
    ) -> None:
        self._system, self._users, self._file, self._uris = system, users, file, list(uris)
        self._s3, self._open_s3, self._rng = s3, open_s3, rng
        self._edit, self._max_replicas = 0, MIN_REPLICAS + 1
        self._outgoing_revisions: set[str] = set()
        self._victims: set[str] = set()  # the replicas that were killed or frozen

    def kill_replica(self) -> None:
        self._signal_busy_replicas(signal.SIGKILL, 1)

    def kill_two_replicas(self) -> None:
        self._signal_busy_replicas(signal.SIGKILL, 2)

    def freeze_replica(self) -> None:
        self._signal_busy_replicas(signal.SIGSTOP, 1)

    def scale(self) -> None:
        """Scales up by load, or down by the manifest, which drains a replica that has requests."""
        scales_up = self._users.active < MAX_USERS
        self._users.active = MAX_USERS if scales_up else MAX_USERS // 2
        self._max_replicas = MIN_REPLICAS + scales_up
        self._write_manifest()

    def roll_out_variable(self) -> None:
        self._edit += 1
        self._roll_out()

    def roll_out_weights(self) -> None:
        self._uris.reverse()
        self._roll_out()

    def restart_gateway(self) -> None:
        self.process("gateway").terminate()

    def kill_autoscaler(self) -> None:
        self.process("autoscaler").kill()

    def cut_off_s3(self) -> None:
        """Cuts off S3 until `recover`, so replicas must start from the weight cache."""
        self._s3.close()

    def has_recovered(self) -> bool:
        """Returns whether every fault so far has been made good."""
        status = self._status()
        return status["ready"] >= MIN_REPLICAS and not any(
            replica["id"] in self._victims
            or replica["revision"] in self._outgoing_revisions
            or replica["phase"] != "ready"
            for replica in status["replicas"]
        )

    def recover(self) -> None:
        """Waits until the system has recovered and answers again, and then gives S3 back."""
        self._system.wait_until(self.has_recovered, "the system to recover")
        self._outgoing_revisions.clear()
        requests = self._users.requests
        self._system.wait_until(lambda: self._users.requests > requests + MAX_USERS, "answers")
        self._s3.close()
        self._s3.enter_context(self._open_s3())

    def process(self, command: str) -> psutil.Process:
        """Returns the newest process of the gateway or the autoscaler."""
        processes = self._system.wait_until(
            lambda: self._system.processes(f"headrace {command}"), command
        )
        return max(processes, key=psutil.Process.create_time)

    def _status(self) -> dict[str, Any]:
        return dict(self._system.wait_until(self._system.status, "the autoscaler"))

    def _roll_out(self) -> None:
        self._outgoing_revisions |= {replica["revision"] for replica in self._status()["replicas"]}
        self._write_manifest()

    def _write_manifest(self) -> None:
        write_manifest(self._file, self._uris[0], self._edit, self._max_replicas)

    def _signal_busy_replicas(self, number: signal.Signals, count: int) -> None:
        """Signals up to `count` replicas that have requests, all within a millisecond."""

        def busy() -> dict[str, psutil.Process]:
            return {
                replica["id"]: process
                for replica in self._status()["replicas"]
                if replica["running"] and replica["id"] not in self._victims
                for process in self._system.processes(f"{replica['id']}.cause")
            }

        processes = self._system.wait_until(busy, "a busy replica")
        for id in self._rng.sample(sorted(processes), min(count, len(processes))):
            self._victims.add(id)
            with suppress(psutil.NoSuchProcess):  # it was draining, and has finished
                processes[id].send_signal(number)
