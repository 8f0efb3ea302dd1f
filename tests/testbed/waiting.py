"""Tests wait on conditions. The deadlines only keep a broken test from waiting for ever."""

import socket
import time

import httpx


def wait_until(condition, what="", timeout_s=180):
    """The first true value of `condition`. A server that is not up yet counts as false."""
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            if value := condition():
                return value
        except httpx.HTTPError as error:
            value = error
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up waiting for {what or condition}; last: {value!r}")
        time.sleep(0.05)


_given_out = set()


def free_port(host="127.0.0.1"):
    """Below the ephemeral range, so no outgoing connection takes it before its server binds."""
    for port in range(21000 + time.time_ns() % 9000, 32000):
        if port not in _given_out:
            try:
                socket.create_server((host, port)).close()
            except OSError:
                continue
            _given_out.add(port)
            return port
    raise AssertionError("no free port")
