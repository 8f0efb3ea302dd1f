import os
import socket
import subprocess
from contextlib import contextmanager

import psutil
import pytest

from headrace_core.parent_death import tie_to_parent
from tests.testbed.waiting import wait_until


@contextmanager
def tied(script, pass_fds=(), **options):
    """Runs a shell script as a tied child. Closing its `stdin` is what a parent's death does."""
    with subprocess.Popen(
        tie_to_parent(["sh", "-c", script], **options),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        pass_fds=pass_fds,
        start_new_session=True,
        text=True,
    ) as child:
        yield child


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_command_keeps_its_process_id_and_exit_code_and_reads_nothing():
    with tied("cat; echo $$; exit 3") as child:
        assert (int(child.stdout.read()), child.wait()) == (child.pid, 3)


@pytest.mark.parametrize("end", ["parent", "command"])
def test_the_whole_group_ends_with_the_parent_or_with_the_command(end):
    with tied("sleep 1000 & echo started; wait") as child:
        child.stdout.readline()
        command = psutil.Process(child.pid)
        family = [command, *command.children()]
        assert len(family) == 3  # with the watcher
        if end == "parent":
            child.stdin.close()
        else:
            child.kill()
        wait_until(lambda: all(map(has_ended, family)), "the process group to end")


def test_with_a_grace_period_sigterm_comes_first():
    with tied("trap 'echo saved; exit' TERM; echo started; sleep 1000 & wait", grace_s=30) as child:
        child.stdout.readline()
        child.stdin.close()
        assert child.stdout.readline() == "saved\n"
        os.killpg(child.pid, 9)  # the watcher, which would sit out the grace period


def test_the_watcher_holds_none_of_the_command_s_sockets():
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        tied("echo started; exec sleep 1000", pass_fds=[listener.fileno()]) as child,
    ):
        child.stdout.readline()
        command = psutil.Process(child.pid)
        (watcher,) = command.children()
        wait_until(lambda: "watch" in watcher.cmdline(), "the watcher to start")
        assert (len(command.net_connections()), len(watcher.net_connections())) == (1, 0)
