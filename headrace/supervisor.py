"""The processes of `headrace up`: a gateway, and an autoscaler that starts the replicas."""

import logging
import os
import secrets
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

import psutil

from autoscaler.local.process import is_alive
from autoscaler.local.rundir import RunDir
from headrace import lifeline
from manifests.errors import HeadraceError
from serve.server import url_of
from serve.wire import SOCKETS_VARIABLE, TOKEN_VARIABLE

log = logging.getLogger(__name__)
_QUICK_DEATH_S = 5
_MOST_QUICK_DEATHS = 5


class _Part:
    """A process that is started again when it dies. Its sockets stay open in between."""

    def __init__(
        self, args: Sequence[str], sockets: Sequence[socket.socket], stdin: int, token: str
    ) -> None:
        self._args, self._sockets, self._stdin, self._token = args, sockets, stdin, token
        self._quick_deaths = 0
        self._start()

    def _start(self) -> None:
        fds = [listener.fileno() for listener in self._sockets]
        ours = {
            lifeline.VARIABLE: "1",
            TOKEN_VARIABLE: self._token,
            SOCKETS_VARIABLE: " ".join(map(str, fds)),
        }
        self._started_s = time.monotonic()
        self.process = subprocess.Popen(
            [*lifeline.COMMAND, *self._args],
            env=os.environ | ours,
            stdin=self._stdin,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=fds,
            start_new_session=True,  # Ctrl-C is for `up`, which stops the parts in order
            errors="replace",
        )
        threading.Thread(target=self._relay_output, daemon=True).start()

    def _relay_output(self) -> None:
        for line in self.process.stdout or ():
            with suppress(OSError):  # the terminal has gone, and the part must not block on it
                sys.stderr.write(line)

    def revive(self) -> None:
        if self.process.poll() is None:
            return
        quick = time.monotonic() - self._started_s < _QUICK_DEATH_S
        self._quick_deaths = self._quick_deaths + 1 if quick else 0
        if self._quick_deaths > _MOST_QUICK_DEATHS:
            raise HeadraceError(f"the {self._args[0]} keeps exiting; its messages are above")
        log.warning("the %s exited with %d; starting it again", self._args[0], self.process.poll())
        self._start()

    def stop(self) -> None:
        for listener in self._sockets:
            listener.close()
        self.process.terminate()
        self.process.wait()


class Supervisor:
    def __init__(
        self, run_dir: RunDir, public: socket.socket, admin: socket.socket, options: dict[str, str]
    ) -> None:
        """`options` has the extra flag of each part, by its name."""
        self._run_dir = run_dir
        stdin, self._lifeline = os.pipe()
        token = secrets.token_urlsafe()
        load = socket.create_server(("127.0.0.1", 0))
        gateway = [f"--port={_port(public)}", f"--admin-port={_port(load)}", options["gateway"]]
        gateway.append(f"--autoscaler-url={url_of(admin)}")
        autoscaler = [f"--port={_port(admin)}", f"--run-dir={run_dir.path}", options["autoscaler"]]
        autoscaler.append(f"--gateway-url={url_of(load)}")
        self._parts = [
            _Part(["gateway", *gateway], [public, load], stdin, token),
            _Part(["autoscaler", *autoscaler], [admin], stdin, token),
        ]

    def revive(self) -> None:
        for part in self._parts:
            part.revive()

    def drain(self) -> None:
        """The gateway goes first: the requests that it holds still need replicas."""
        for part in self._parts:
            part.stop()

    def kill(self) -> None:
        """Ends whatever is left, and returns when it is gone."""
        roots = [part.process.pid for part in self._parts if part.process.poll() is None]
        roots += [record.pid for record in self._run_dir.records() if is_alive(record)]
        family: list[psutil.Process] = []
        for pid in roots:
            with suppress(psutil.Error):
                root = psutil.Process(pid)
                family += [root, *root.children(recursive=True)]
        os.close(self._lifeline)
        for process in family:
            with suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        psutil.wait_procs(family, timeout=2)


def _port(listener: socket.socket) -> int:
    return int(listener.getsockname()[1])
