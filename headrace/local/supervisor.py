"""Starts, restarts and stops the gateway and the autoscaler of `headrace up`.

The autoscaler starts the replicas. All of these processes are tied to `up`, not to each other: none
outlives `up`, and replicas outlive an autoscaler that is killed.
"""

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

from autoscaler.fleets.local.process import HEADRACE_COMMAND, is_alive
from autoscaler.fleets.local.run_dir import RunDir
from headrace.local.notices import DRAINING, NOTICE_FD_VARIABLE
from headrace_core.errors import HeadraceError
from headrace_core.parent_death import tie_to_parent
from serve.protocol import SOCKETS_VARIABLE, TOKEN_VARIABLE
from serve.server import url_of

log = logging.getLogger(__name__)
_EARLY_EXIT_S = 5  # a process that exits sooner than this may be in a crash loop
_MAX_EARLY_EXITS = 5  # in a row
_KILL_TIMEOUT_S = 2
_MAX_SILENCE_S = 10  # a process that sends no heartbeat for this long is frozen
_MAX_START_S = 120  # its imports come before its first heartbeat
# After a longer gap between two checks, `up` or the whole machine was suspended, not the child.
_MAX_CHECK_GAP_S = 3
_EXIT_POLL_S = 0.05


class _SupervisedProcess:
    """Runs one gateway or autoscaler, and copies its output to our standard error."""

    def __init__(
        self,
        args: Sequence[str],
        listeners: Sequence[socket.socket],
        stdin: socket.socket,
        token: str,
        keep_stdin: bool = False,
    ) -> None:
        self.name, self.started_s = args[0], time.monotonic()
        listener_fds = [listener.fileno() for listener in listeners]
        self.draining = False
        self._checked_s, self._silence_left_s = self.started_s, float(_MAX_START_S)
        self._notices, notice_writer = socket.socketpair()
        self._notices.setblocking(False)
        notice_writer.setblocking(False)
        variables = {
            NOTICE_FD_VARIABLE: str(notice_writer.fileno()),
            TOKEN_VARIABLE: token,
            SOCKETS_VARIABLE: " ".join(map(str, listener_fds)),
        }
        with notice_writer:
            self.process = subprocess.Popen(
                tie_to_parent([*HEADRACE_COMMAND, *args], keep_stdin=keep_stdin),
                env=os.environ | variables,
                stdin=stdin.fileno(),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[*listener_fds, notice_writer.fileno()],
                start_new_session=True,  # also keeps Ctrl-C for `up`, which stops them in order
                errors="replace",
            )
        threading.Thread(target=self._copy_output, daemon=True).start()

    def _copy_output(self) -> None:
        for line in self.process.stdout or ():
            with suppress(OSError):  # the terminal has gone; keep reading, or the child would block
                sys.stderr.write(line)

    @property
    def running(self) -> bool:
        return self.process.poll() is None

    def check(self) -> None:
        """Reads the notices that the process has sent, and kills it if it is frozen."""
        now_s = time.monotonic()
        self._silence_left_s -= min(now_s - self._checked_s, _MAX_CHECK_GAP_S)
        self._checked_s = now_s
        with suppress(BlockingIOError):
            while notices := self._notices.recv(4096):
                self._silence_left_s = _MAX_SILENCE_S
                self.draining = self.draining or DRAINING in notices
        if self._silence_left_s < 0 and self.running:
            log.warning("the %s is frozen; killing it", self.name)
            self.process.kill()
            self._silence_left_s = _MAX_SILENCE_S


class Supervisor:
    """Keeps a gateway and an autoscaler running.

    It holds their listening sockets open during a restart, so that callers wait and none fails.
    """

    def __init__(
        self,
        run_dir: RunDir,
        api_socket: socket.socket,
        admin_socket: socket.socket,
        gateway_flags: Sequence[str],
        autoscaler_flags: Sequence[str],
    ) -> None:
        self._run_dir, self._api_socket, self._admin_socket = run_dir, api_socket, admin_socket
        self._gateway_flags, self._autoscaler_flags = gateway_flags, autoscaler_flags
        # This is the pipe of `tie_to_parent`. As a socket pair, it also tells us when the last
        # watcher has exited.
        self._parent_end, self._children_end = socket.socketpair()
        self._token = secrets.token_urlsafe()
        self._early_exits: Counter[str] = Counter()
        self._gateway_admin_urls: dict[
            _SupervisedProcess, str
        ] = {}  # all but the newest are draining
        self._gateway = self._start_gateway()
        self._autoscaler = self._start_autoscaler()

    def restart_stopped(self) -> None:
        """Replaces a process that has exited or is frozen, and a gateway that is draining.

        Raises `HeadraceError` for a process that is in a crash loop.
        """
        for child in (*self._gateway_admin_urls, self._autoscaler):
            child.check()
        if self._gateway.draining:
            log.info("the gateway is finishing its requests; starting it again beside that one")
            self._gateway = self._start_gateway()
        elif not self._gateway.running:
            self._record_exit(self._gateway)
            self._gateway = self._start_gateway()
        self._publish_gateways(self._gateway_admin_urls)
        if not self._autoscaler.running:
            self._record_exit(self._autoscaler)
            self._autoscaler = self._start_autoscaler()

    def drain(self) -> None:
        """Stops the gateways and then the autoscaler, which drains the replicas.

        The gateways go first because the requests that they hold still need replicas.
        """
        self._api_socket.close()
        _terminate(list(self._gateway_admin_urls))
        self._admin_socket.close()
        _terminate([self._autoscaler])

    def kill(self) -> None:
        """Kills whatever is left, and returns when it is gone."""
        children = [*self._gateway_admin_urls, self._autoscaler]
        root_pids = [child.process.pid for child in children if child.running]
        root_pids += [
            record.pid for record in self._run_dir.replica_processes() if is_alive(record)
        ]
        processes: list[psutil.Process] = []
        for pid in root_pids:
            with suppress(psutil.Error):
                root = psutil.Process(pid)
                processes += [root, *root.children(recursive=True)]
        # End of file makes every watcher kill its process group. That reaches what the list lacks:
        # a spare whose autoscaler has died, and the watcher of a process that has just exited.
        self._parent_end.shutdown(socket.SHUT_WR)
        for process in processes:
            with suppress(psutil.Error):
                process.send_signal(signal.SIGKILL)
        # Our end becomes readable when no process has the other end open any more.
        self._children_end.close()
        select.select([self._parent_end], [], [], _KILL_TIMEOUT_S)
        psutil.wait_procs(processes, timeout=_KILL_TIMEOUT_S)

    def _start_gateway(self) -> _SupervisedProcess:
        # Each has its own admin port, so that the autoscaler also reads a draining one's load.
        with socket.create_server(("127.0.0.1", 0)) as gateway_admin:
            args = [
                "gateway",
                f"--port={_port(self._api_socket)}",
                f"--admin-port={_port(gateway_admin)}",
                *self._gateway_flags,
                f"--autoscaler-url={url_of(self._admin_socket)}",
            ]
            listeners = [self._api_socket, gateway_admin]
            gateway = _SupervisedProcess(args, listeners, self._children_end, self._token)
            self._publish_gateways(self._gateway_admin_urls | {gateway: url_of(gateway_admin)})
        return gateway

    def _start_autoscaler(self) -> _SupervisedProcess:
        args = [
            "autoscaler",
            f"--port={_port(self._admin_socket)}",
            f"--run-dir={self._run_dir.path}",
            *self._autoscaler_flags,
        ]
        # It keeps the pipe, with which it ties the replicas to `up`.
        return _SupervisedProcess(
            args, [self._admin_socket], self._children_end, self._token, keep_stdin=True
        )

    def _publish_gateways(self, admin_urls: dict[_SupervisedProcess, str]) -> None:
        """Tells the autoscaler, through the run directory, which of these gateways still run."""
        running = {gateway: url for gateway, url in admin_urls.items() if gateway.running}
        if running != self._gateway_admin_urls:
            self._gateway_admin_urls = running
            self._run_dir.save_gateway_urls(list(running.values()))

    def _record_exit(self, child: _SupervisedProcess) -> None:
        """Logs that a process has exited, or raises `HeadraceError` if it is in a crash loop."""
        if time.monotonic() - child.started_s < _EARLY_EXIT_S:
            self._early_exits[child.name] += 1
        else:
            self._early_exits[child.name] = 0
        if self._early_exits[child.name] > _MAX_EARLY_EXITS:
            raise HeadraceError(f"the {child.name} keeps exiting; its messages are above")
        exit_code = child.process.returncode
        log.warning("the %s exited with %d; starting it again", child.name, exit_code)


def _terminate(children: Sequence[_SupervisedProcess]) -> None:
    """Sends SIGTERM to all of them, and waits until each has exited or is found frozen."""
    for child in children:
        child.process.terminate()
    while any(child.running for child in children):
        for child in children:
            child.check()
        time.sleep(_EXIT_POLL_S)


def _port(listener: socket.socket) -> int:
    return int(listener.getsockname()[1])
