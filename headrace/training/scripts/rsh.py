"""A remote shell among the pods of one MPIJob, for images that have no ssh.

    rsh.py --serve [COMMAND...]   on a worker; it ends when COMMAND does
    rsh.py HOST COMMAND...        as mpirun's agent; it waits until HOST listens

A command runs only if it is signed, with a challenge, by the job's own key.
"""

from __future__ import annotations

import hmac
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

PORT = int(os.environ.get("HEADRACE_RSH_PORT", "7022"))
KEY_FILE = Path(os.environ.get("HEADRACE_RSH_KEY_FILE", "/etc/mpi-key/key"))
_CHALLENGE_BYTES = _SIGNATURE_BYTES = 32
_MOST_COMMAND_BYTES = 1 << 20
_HEAD = struct.Struct("!i")  # a length, or an exit code as -1 - code


def _sign(challenge: bytes, command: bytes) -> bytes:
    return hmac.new(KEY_FILE.read_bytes(), challenge + command, "sha256").digest()


def _read(peer: socket.socket, count: int) -> bytes:
    data = b""
    while len(data) < count:
        if not (piece := peer.recv(count - len(data))):
            raise ConnectionError("the other side hung up")
        data += piece
    return data


def _answer(peer: socket.socket) -> None:
    with peer, suppress(OSError):
        peer.settimeout(30)
        peer.sendall(challenge := os.urandom(_CHALLENGE_BYTES))
        signature, (size,) = _read(peer, _SIGNATURE_BYTES), _HEAD.unpack(_read(peer, _HEAD.size))
        command = _read(peer, min(size, _MOST_COMMAND_BYTES))
        if not hmac.compare_digest(signature, _sign(challenge, command)):
            return
        peer.settimeout(None)
        reading, writing = os.pipe()
        shell = [b"/bin/sh", b"-c", command]
        child = subprocess.Popen(shell, stdin=peer.fileno(), stdout=writing, stderr=writing)
        os.close(writing)
        with os.fdopen(reading, "rb", buffering=0) as output:
            while data := output.read(1 << 16):
                peer.sendall(_HEAD.pack(len(data)) + data)
        peer.sendall(_HEAD.pack(-1 - _shell_code(child.wait())))


def _shell_code(code: int) -> int:
    return 128 - code if code < 0 else code


def serve(command: list[str]) -> int:
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    listener = socket.create_server(("", PORT), family=family, dualstack_ipv6=both)

    def accept() -> None:
        while True:
            threading.Thread(target=_answer, args=[listener.accept()[0]], daemon=True).start()

    threading.Thread(target=accept, daemon=True).start()
    child = subprocess.Popen(command) if command else None
    signal.signal(signal.SIGTERM, lambda *_: child.terminate() if child else sys.exit(0))
    while not child:
        signal.pause()
    return _shell_code(child.wait())


def _connect(host: str) -> socket.socket:
    domain = os.environ.get("HEADRACE_DOMAIN")
    name = f"{host}.{domain}" if domain and "." not in host else host
    while True:
        with suppress(OSError):
            peer = socket.create_connection((name, PORT), timeout=5)
            peer.settimeout(None)
            return peer
        time.sleep(0.5)


def call(host: str, words: list[str]) -> int:
    peer, command = _connect(host), os.fsencode(" ".join(words))
    signature = _sign(_read(peer, _CHALLENGE_BYTES), command)
    peer.sendall(signature + _HEAD.pack(len(command)) + command)

    def forward_input() -> None:
        with suppress(OSError):
            while data := os.read(0, 1 << 16):
                peer.sendall(data)
            peer.shutdown(socket.SHUT_WR)

    threading.Thread(target=forward_input, daemon=True).start()
    while (size := _HEAD.unpack(_read(peer, _HEAD.size))[0]) >= 0:
        sys.stdout.buffer.write(_read(peer, size))
        sys.stdout.buffer.flush()
    return int(-1 - size)


def main(args: list[str]) -> int:
    if args[0] == "--serve":
        return serve(args[1:])
    host, *words = args[next(i for i, arg in enumerate(args) if not arg.startswith("-")) :]
    try:
        return call(host, words)
    except OSError as error:
        print(f"{host}: {error}", file=sys.stderr)
        return 255  # as ssh does


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
