"""The processes of `headrace up`: a gateway, and an autoscaler that starts the replicas."""

import logging
import os
import secrets
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

import psutil

from autoscaler.fleets.local.process import is_alive
from autoscaler.fleets.local.run_dir import RunDir
from headrace import lifeline
from headrace_core.errors import HeadraceError
from serve.protocol import SOCKETS_VARIABLE, TOKEN_VARIABLE
from serve.server import url_of

log = logging.getLogger(__name__)
_QUICK_DEATH_S = 5
_MOST_QUICK_DEATHS = 5


class _Part:
    """One run of the gateway or of the autoscaler."""

    def __init__(
        self, args: Sequence[str], sockets: Sequence[socket.socket], stdin: int, token: str
    ) -> None:
        self.name, self.started_s = args[0], time.monotonic()
        fds = [listener.fileno() for listener in sockets]
        self._notice, theirs = socket.socketpair()
        ours = {
            lifeline.VARIABLE: "1",
            lifeline.NOTICE_VARIABLE: str(theirs.fileno()),
            TOKEN_VARIABLE: token,
            SOCKETS_VARIABLE: " ".join(map(str, fds)),
        }
        with theirs:
            self.process = subprocess.Popen(
                [*lifeline.COMMAND, *args],
                env=os.environ | ours,
                stdin=stdin,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[*fds, theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for `up`, which stops the parts in order
                errors="replace",
            )
        threading.Thread(target=self._relay_output, daemon=True).start()

    def _relay_output(self) -> None:
        for line in self.process.stdout or ():
            with suppress(OSError):  # the terminal has gone, and the part must not block on it
                sys.stderr.write(line)

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    @property
    def gave_notice(self) -> bool:
        return bool(select.select([self._notice], [], [], 0)[0]) and bool(self._notice.recv(1))


class Supervisor:
    """Replaces a part that ends. The ports stay open in between, so callers wait and none fails."""

    def __init__(
        self,
        run_dir: RunDir,
        public: socket.socket,
        admin: socket.socket,
        options: dict[str, list[str]],
    ) -> None:
        """`options` has the extra flags of each part, by its name."""
        self._run_dir, self._public, self._admin, self._options = run_dir, public, admin, options
        self._stdin, self._lifeline = os.pipe()
        self._token = secrets.token_urlsafe()
        self._quick_deaths: Counter[str] = Counter()
        self._gateways: dict[_Part, str] = {}  # with their admin URLs; all but one are draining
        self._gateway = self._start_gateway()
        self._autoscaler = self._start_autoscaler()

    def _start_gateway(self) -> _Part:
        # A port for each, so that the autoscaler reads the load of one that drains as well.
        with socket.create_server(("127.0.0.1", 0)) as load:
            args = ["gateway", f"--port={_port(self._public)}", f"--admin-port={_port(load)}"]
            args += [*self._options["gateway"], f"--autoscaler-url={url_of(self._admin)}"]
            part = _Part(args, [self._public, load], self._stdin, self._token)
            self._keep_gateways(self._gateways | {part: url_of(load)})
        return part

    def _start_autoscaler(self) -> _Part:
        args = ["autoscaler", f"--port={_port(self._admin)}", f"--run-dir={self._run_dir.path}"]
        return _Part([*args, *self._options["autoscaler"]], [self._admin], self._stdin, self._token)

    def _keep_gateways(self, gateways: dict[_Part, str]) -> None:
        if (running := {p: url for p, url in gateways.items() if p.running}) != self._gateways:
            self._gateways = running
            self._run_dir.save_gateways(list(running.values()))

    def revive(self) -> None:
        if self._gateway.gave_notice:
            log.info("the gateway is finishing its requests; starting it again beside that one")
            self._gateway = self._start_gateway()
        elif self._has_died(self._gateway):
            self._gateway = self._start_gateway()
        self._keep_gateways(self._gateways)
        if self._has_died(self._autoscaler):
            self._autoscaler = self._start_autoscaler()

    def _has_died(self, part: _Part) -> bool:
        if part.running:
            return False
        quick = time.monotonic() - part.started_s < _QUICK_DEATH_S
        self._quick_deaths[part.name] = self._quick_deaths[part.name] + 1 if quick else 0
        if self._quick_deaths[part.name] > _MOST_QUICK_DEATHS:
            raise HeadraceError(f"the {part.name} keeps exiting; its messages are above")
        log.warning("the %s exited with %d; starting it again", part.name, part.process.returncode)
        return True

    def drain(self) -> None:
        """The gateways go first: the requests that they hold still need replicas."""
        for listener, parts in (
            (self._public, list(self._gateways)),
            (self._admin, [self._autoscaler]),
        ):
            listener.close()
            for part in parts:
                part.process.terminate()
            for part in parts:
                part.process.wait()

    def kill(self) -> None:
        """Ends whatever is left, and returns when it is gone."""
        roots = [part.process.pid for part in (*self._gateways, self._autoscaler) if part.running]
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
