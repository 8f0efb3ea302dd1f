"""One rank's process, tied to ours."""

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

# Our end of its standard input closes however we die. SIGTERM comes first, because torchrun's and
# mpirun's children have groups of their own, and only their parents can end them.
_TETHER = (
    'exec 3<&0; (trap "" TERM; read _ <&3; kill -s TERM 0; sleep 5; kill -s KILL 0) '
    '>/dev/null 2>&1 & exec "$@" </dev/null 3<&-'
)
_MARK = "HEADRACE_PROCESS"
_LONGEST_LINE = 1 << 16


class RankProcess:
    def __init__(self, role: Role, launch: Launch, on_line: Callable[[str, bytes], None]) -> None:
        self.role = role
        self.lines: deque[str] = deque(maxlen=LAST_LINES)
        self._mark = secrets.token_hex(8)
        self._seen = RankStatus(role, "running", time.monotonic())
        self._child = subprocess.Popen(
            ["/bin/sh", "-c", _TETHER, role.name, *launch.command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=launch.folder,
            env=launch.env | {_MARK: self._mark},
            start_new_session=True,
        )
        self._copier = threading.Thread(target=self._copy, args=[on_line], daemon=True)
        self._copier.start()
        # A thread of its own times the end well enough to tell the first failure from its echoes.
        threading.Thread(target=self._await_end, daemon=True).start()

    def see(self) -> RankStatus:
        return self._seen

    def ask_to_stop(self) -> None:
        self._signal_group(signal.SIGTERM)

    def close(self, deadline_s: float) -> None:
        """Ends all that it has started, as the end of a container would."""
        try:
            with suppress(subprocess.TimeoutExpired):
                self._child.wait(max(0, deadline_s - time.monotonic()))
        finally:
            self._signal_group(signal.SIGKILL)
            for process in psutil.process_iter():
                with suppress(psutil.Error):
                    if process.environ().get(_MARK) == self._mark:
                        process.kill()
        self._copier.join(timeout=5)
        if self._child.stdin:
            self._child.stdin.close()

    def _signal_group(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
            os.killpg(self._child.pid, number)

    def _await_end(self) -> None:
        code = self._child.wait()
        cause = f"was killed by signal {-code}" if code < 0 else ""
        self._seen = RankStatus(
            self.role, "ended", time.monotonic(), 128 - code if code < 0 else code, cause
        )

    def _copy(self, on_line: Callable[[str, bytes], None]) -> None:
        assert self._child.stdout
        with self._child.stdout as output:
            while line := output.readline(_LONGEST_LINE):
                self.lines.append(line.decode(errors="replace").rstrip())
                with suppress(BrokenPipeError):  # whoever read our output may have had enough
                    on_line(self.role.name, line)
