"""An engine's process, tied to ours."""

import asyncio
import os
import re
import signal
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress

from headrace_core.logs import wants_json, write_json

# Our end of the child's standard input closes when we die, however we die. A watcher then kills
# the whole process group. Unlike PR_SET_PDEATHSIG this reaches grandchildren and works on macOS.
_TETHER = 'exec 3<&0; (read _ <&3; kill -s KILL 0) >/dev/null 2>&1 & exec "$@" </dev/null 3<&-'
_KEPT_LINES = 200


class Child(asyncio.SubprocessProtocol):
    """Its output goes to our standard error, and the last of it is kept."""

    def __init__(self) -> None:
        self.lines: deque[str] = deque(maxlen=_KEPT_LINES)
        self._unfinished = b""
        self._exited, self._output_ended = asyncio.Event(), asyncio.Event()
        self._transport: asyncio.SubprocessTransport

    @classmethod
    async def start(cls, command: Sequence[str], env: Mapping[str, str]) -> "Child":
        transport, child = await asyncio.get_running_loop().subprocess_exec(
            cls,
            *("/bin/sh", "-c", _TETHER, "sh", *command),
            stderr=asyncio.subprocess.STDOUT,
            env=env,
            start_new_session=True,
        )
        child._transport = transport
        return child

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        *whole, self._unfinished = (self._unfinished[-4096:] + data).split(b"\n")
        lines = [line.decode(errors="replace").rstrip() for line in whole if line.strip()]
        self.lines.extend(lines)
        if not wants_json():
            sys.stderr.write(data.decode(errors="replace"))
            return
        for line in lines:
            level = re.search(r"\b(WARNING|ERROR)\b", line[:80])
            write_json(level[1].lower() if level else "info", "vllm", line)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        if fd == 1:
            self.pipe_data_received(fd, b"\n" if self._unfinished else b"")
            self._output_ended.set()

    def process_exited(self) -> None:
        self._exited.set()

    async def ending(self) -> str | None:
        """How it ended, once all that it wrote has been read; None while it runs."""
        if not self._exited.is_set():
            return None
        self._kill_group()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._output_ended.wait(), 2)
        code = self._transport.get_returncode() or 0
        return f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"

    async def stop(self, grace_s: float) -> None:
        if not self._exited.is_set():
            with suppress(ProcessLookupError, TimeoutError):
                self._transport.terminate()
                await asyncio.wait_for(self._exited.wait(), grace_s)
        self._kill_group()
        await self._exited.wait()
        self._transport.close()

    def _kill_group(self) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS refuses a group of zombies
            os.killpg(self._transport.get_pid(), signal.SIGKILL)
