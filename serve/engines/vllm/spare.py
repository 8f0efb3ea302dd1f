"""A fresh interpreter that does the imports of vLLM's engine core before vLLM asks for one.

It takes the place of the first process that `multiprocessing` spawns, with the descriptors and the
environment that the process would have had. Nothing is forked. If vLLM has meanwhile changed a
variable that the imports went by, the spare leaves and the process is spawned as usual.

Like the launcher, this runs in vLLM's interpreter and uses nothing of Headrace.
"""

import gc
import importlib
import json
import os
import resource
import signal
import socket
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing import spawn, util
from pathlib import Path
from typing import Any, NoReturn

_IMPORT = "vllm.v1.engine.core"
# A spawned process is told its descriptors by number, so the imports are kept off the low ones.
_FIRST_FREE_DESCRIPTOR = 200
# Read by the loader, the interpreter or a native library, where the reading cannot be seen.
_READ_UNSEEN = (
    *("LD_", "DYLD_", "PYTHON", "MALLOC_", "OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_"),
    *("CUDA_", "HIP_", "ROCR_", "HSA_", "ZE_"),
)
_THREADS = "OMP_NUM_THREADS"  # vLLM sets it for the engine core, and torch can be told later
_TAKEN = b"+"


def offer_spare() -> None:
    """Starts the spare as a child of this process, so that it can be waited for like any other."""
    if os.environ.get("VLLM_WORKER_MULTIPROC_METHOD", "spawn") != "spawn":
        return
    spawn_afresh, python = util.spawnv_passfds, spawn.get_executable()
    ours, theirs = socket.socketpair()
    with theirs:
        command = [python, "-P", __file__, str(theirs.fileno())]
        pid = spawn_afresh(os.fsencode(python), command, [theirs.fileno()])

    def spawn_or_hand_over(path: Any, args: Any, passfds: Sequence[int]) -> int:
        if args[-1] != "--multiprocessing-fork":  # the resource tracker
            return spawn_afresh(path, args, passfds)
        util.spawnv_passfds = spawn_afresh
        with ours:
            # For NUMA binding, vLLM puts a wrapper in the interpreter's place.
            if path == python and _hand_over(ours, args[-2], sorted(set(passfds))):
                return pid
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        return spawn_afresh(path, args, passfds)

    util.spawnv_passfds = spawn_or_hand_over


def _hand_over(channel: socket.socket, program: str, descriptors: list[int]) -> bool:
    order = {
        "program": program,
        "descriptors": descriptors,
        "environment": dict(os.environ),
        "most_files": resource.getrlimit(resource.RLIMIT_NOFILE),  # which vLLM raises
    }
    with suppress(OSError):
        socket.send_fds(channel, [b"\n"], descriptors)
        channel.sendall(json.dumps(order).encode())
        channel.shutdown(socket.SHUT_WR)
        return channel.recv(1) == _TAKEN
    return False


def _wait_for_order(channel: socket.socket) -> str:
    """Returns the program to run, with everything in place for it."""
    at_start, kept = dict(os.environ), _keep_descriptors()
    # vLLM names its processes, for ps and nvidia-smi. The library finds the place for a name by
    # the environment, and could not once that has been replaced.
    with suppress(ModuleNotFoundError):
        importlib.import_module("setproctitle").getproctitle()
    # On a CPU vLLM always sets this, and torch reads it at import.
    if os.environ.get("VLLM_TARGET_DEVICE") == "cpu":
        os.environ["TORCHINDUCTOR_CPP_DYNAMIC_THREADS"] = "1"
    # The name is private to vLLM. If it has moved, the process does its own imports as it would.
    with _variables_read() as read, suppress(ModuleNotFoundError):
        importlib.import_module(_IMPORT)
    asked, received, _, _ = socket.recv_fds(channel, 1, len(kept))
    if not asked:
        sys.exit()
    with channel.makefile("rb") as stream:
        order = json.load(stream)
    numbers, wanted = order["descriptors"], order["environment"]
    too_late = {name for name in _differing(os.environ, wanted) if name in read}
    too_late |= {
        name for name in _differing(at_start, wanted) if _too_late_unseen(name, at_start, wanted)
    }
    if too_late := too_late - {_THREADS}:
        _leave(f"vLLM has set {', '.join(sorted(too_late))}")
    if not kept.issuperset(numbers):
        _leave("vLLM has many files open")
    for number, descriptor in zip(numbers, received, strict=True):
        os.dup2(descriptor, number)
    for descriptor in kept.difference(numbers).union(received):
        os.close(descriptor)
    _adopt(wanted)
    resource.setrlimit(resource.RLIMIT_NOFILE, order["most_files"])
    channel.sendall(_TAKEN)
    return str(order["program"])


def _leave(cause: str) -> NoReturn:
    print(f"{cause}, so its engine core does its own imports", file=sys.stderr, flush=True)
    sys.exit()


def _keep_descriptors() -> set[int]:
    kept = {os.open(os.devnull, os.O_RDONLY)}
    while max(kept) < _FIRST_FREE_DESCRIPTOR - 1:
        kept.add(os.dup(min(kept)))
    return kept


@contextmanager
def _variables_read() -> Iterator[set[str]]:
    read: set[str] = set()
    kind: Any = type(os.environ)
    get = kind.__getitem__

    def noting(environment: object, name: str) -> Any:
        read.add(name)
        return get(environment, name)

    kind.__getitem__ = noting
    try:
        yield read
    finally:
        kind.__getitem__ = get


def _differing(one: Mapping[str, str], other: Mapping[str, str]) -> set[str]:
    return {name for name, _ in one.items() ^ other.items()}


def _too_late_unseen(name: str, at_start: Mapping[str, str], wanted: Mapping[str, str]) -> bool:
    if name not in ("LD_PRELOAD", "LD_LIBRARY_PATH"):
        return name.startswith(_READ_UNSEEN) and wanted.get(name) != os.environ.get(name)
    # OpenCV's import names a folder that does not exist, and vLLM a library that torch has loaded.
    added = set(wanted.get(name, "").split(":")) - set(at_start.get(name, "").split(":"))
    loaded = Path("/proc/self/maps").read_text().split()
    return any(
        path and Path(path).exists() and os.path.realpath(path) not in loaded for path in added
    )


def _adopt(environment: Mapping[str, str]) -> None:
    threads = environment.get(_THREADS)
    if threads and threads != os.environ.get(_THREADS) and (torch := sys.modules.get("torch")):
        torch.set_num_threads(int(threads))
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update(environment)


if __name__ == "__main__":
    gc.set_threshold(50_000)  # as in the launcher
    # The channel moves up, out of the way of the descriptors that are to come.
    os.dup2(int(sys.argv[1]), _FIRST_FREE_DESCRIPTOR, inheritable=False)
    os.close(int(sys.argv[1]))
    with socket.socket(fileno=_FIRST_FREE_DESCRIPTOR) as channel:
        program = _wait_for_order(channel)
    sys.argv = ["-c", "--multiprocessing-fork"]
    exec(program, {})
