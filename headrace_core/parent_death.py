"""Ends a child process, and all that it has started, when its parent dies.

The parent holds the writing end of a pipe, and the child's standard input is the reading end.
However the parent dies, the pipe closes, and a watcher in the child's process group then kills the
group. Unlike PR_SET_PDEATHSIG, this reaches grandchildren and works on macOS.

This file also runs as a script, before each such child, so it imports only what Python has loaded
anyway or loads in a moment.
"""

import errno
import os
import select
import signal
import sys
import time

_SCRIPT = (sys.executable, "-I", "-S", __file__)
_POLL_S = 0.2
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126  # a shell's exit codes


def tie_to_parent(command: list[str], *, grace_s: float = 0, keep_stdin: bool = False) -> list[str]:
    """Returns a command line that runs `command` under a watcher, with the same process id.

    Start it with `start_new_session=True` and with the pipe as its standard input. When the pipe
    closes or the command ends, its process group gets SIGTERM, and SIGKILL after `grace_s`.
    The command reads /dev/null, unless `keep_stdin` leaves it the pipe, with which it can tie its
    own children to the same parent.
    """
    return [*_SCRIPT, "run", str(grace_s), "pipe" if keep_stdin else "null", *command]


def _run(grace_s: str, stdin: str, *command: str) -> None:
    """Starts the watcher, and replaces this process with the command."""
    pid = os.getpid()
    if os.fork() == 0:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        # A watcher that held a listening socket would keep the port of a dead server open.
        inherited = [int(name) for name in os.listdir("/dev/fd")]  # noqa: PTH208, pathlib is slow
        os.closerange(1, max(inherited) + 1)
        # Started afresh, so that `ps` does not show the command twice.
        os.execv(sys.executable, [*_SCRIPT, "watch", grace_s, str(pid)])
    if stdin == "null":
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec keeps that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except FileNotFoundError:
        print(f"{command[0]}: not found", file=sys.stderr)
        sys.exit(_NOT_FOUND)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # a script without a #! line, which a shell runs itself
            os.execv("/bin/sh", ["sh", "-c", 'exec "$@"', "sh", *command])
        print(f"{command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(_NOT_EXECUTABLE)


def _watch(grace_s: str, command_pid: str) -> None:
    """Waits until the pipe closes or the command ends, then kills this process group."""
    while os.getppid() == int(command_pid):
        if select.select([0], [], [], _POLL_S)[0] and not os.read(0, 1):
            break
    if float(grace_s):
        os.killpg(0, signal.SIGTERM)
        time.sleep(float(grace_s))
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    (_run if sys.argv[1] == "run" else _watch)(*sys.argv[2:])
