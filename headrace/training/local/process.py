"""Runs one rank as a child process."""

import os
import secrets
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import psutil

from headrace.training.job import Role
from headrace.training.lifecycle import LAST_LINES, RankStatus
from headrace.training.local.launch import Launch
from headrace_core.parent_death import tie_to_parent

# If we die, SIGTERM comes this long before SIGKILL. The children of torchrun and mpirun have
# process groups of their own, so only their parents can end them.
_ORPHAN_GRACE_S = 5
_MARK = "HEADRACE_PROCESS"  # a variable by which a rank's descendants are found in any group
_MAX_LINE_BYTES = 1 << 16


class RankProcess:
    """Starts a rank, passes on its output, and keeps its status current."""

    def __init__(self, role: Role, launch: Launch, on_line: Callable[[str, bytes], None]) -> None:
        self.role = role
        self.lines: deque[str] = deque(maxlen=LAST_LINES)
        self._mark = secrets.token_hex(8)
        self.status = RankStatus(role, "running", time.monotonic())
        self._child = subprocess.Popen(
            tie_to_parent(launch.command, grace_s=_ORPHAN_GRACE_S),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=launch.folder,
            env=launch.env | {_MARK: self._mark},
            start_new_session=True,
        )
        self._log_thread = threading.Thread(target=self._copy_output, args=[on_line], daemon=True)
        self._log_thread.start()
        # A thread times the exit precisely enough to tell the first failure from those it causes.
        threading.Thread(target=self._wait_for_exit, daemon=True).start()

    def terminate(self) -> None:
        self._signal_group(signal.SIGTERM)

    def close(self, deadline_s: float) -> None:
        """Waits until the deadline, then kills all that the rank started, as a container's end
        would.
        """
        try:
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(max(0, deadline_s - time.monotonic()))
        finally:
            self._signal_group(signal.SIGKILL)
            for process in psutil.process_iter():
                with suppress(psutil.Error):
                    if process.environ().get(_MARK) == self._mark:
                        process.kill()
        self._log_thread.join(timeout=5)
        if self._child.stdin:
            self._child.stdin.close()

    def _signal_group(self, number: int) -> None:
        if self._child.returncode is not None:
            return  # its watcher ends the group, whose id may then be given to another
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
            os.killpg(self._child.pid, number)

    def _wait_for_exit(self) -> None:
        code = self._child.wait()
        cause = f"was killed by signal {-code}" if code < 0 else ""
        self.status = RankStatus(
            self.role, "ended", time.monotonic(), 128 - code if code < 0 else code, cause
        )

    def _copy_output(self, on_line: Callable[[str, bytes], None]) -> None:
        assert self._child.stdout
        with self._child.stdout as output:
            while line := output.readline(_MAX_LINE_BYTES):
                self.lines.append(line.decode(errors="replace").rstrip())
                with suppress(BrokenPipeError):  # whoever read our output may have had enough
                    on_line(self.role.name, line)
