"""Proxies TCP to a local server, to count bytes, add TLS, slow it down or cut a body short."""

import select
import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress


class Throttle:
    """Limits a rate: called with the size of a chunk, it returns when that chunk may be sent."""

    def __init__(self, bytes_per_s):
        self._bytes_per_s, self._free_at_s, self._lock = bytes_per_s, 0.0, threading.Lock()

    def __call__(self, size):
        with self._lock:
            # A late wake-up is made up for, but idle time is not saved for a burst.
            began_s = max(self._free_at_s, time.monotonic() - 0.05)
            due_s = self._free_at_s = began_s + size / self._bytes_per_s
        time.sleep(max(0, due_s - time.monotonic()))


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True
    allow_reuse_address = True
    request_queue_size = 256

    def __init__(self, upstream_port, tls, port):
        super().__init__(("127.0.0.1", port), _Connection)
        self.upstream_port, self.tls = upstream_port, tls
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.lock = threading.Lock()
        self.bytes_down = 0
        self.requests = []  # their first lines
        self.delay_s = 0  # before each request
        self.pace = lambda: (
            lambda size: None
        )  # returns the Throttle, or the like, of a new connection
        self.faults = []  # "stall" or "close", each used on one connection
        self.fault_after_bytes = 100_000
        self.is_down = False  # drops every connection, as a server that is restarting does
        self.on_fault = lambda: None
        self.closing = threading.Event()


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, client = self.server, self.request
        with suppress(OSError), socket.create_connection(("127.0.0.1", proxy.upstream_port)) as up:
            if proxy.tls:
                client = proxy.tls.wrap_socket(client, server_side=True)
            self._pump(proxy, client, up)

    def _pump(self, proxy, client, upstream):
        sent, pace = 0, proxy.pace()
        while True:
            readable, _, _ = select.select([client, upstream], [], [])
            if proxy.is_down or not (data := readable[0].recv(65536)):
                return
            if readable[0] is client:
                proxy.requests.append(data.partition(b"\r\n")[0].decode(errors="replace"))
                time.sleep(proxy.delay_s)
                upstream.sendall(data)
                continue
            sent += len(data)
            with proxy.lock:
                proxy.bytes_down += len(data)
                fault = sent > proxy.fault_after_bytes and proxy.faults and proxy.faults.pop()
            if fault:
                proxy.on_fault()
                if fault == "stall":
                    proxy.closing.wait()  # set when the test leaves `proxy_to`
                return
            pace(len(data))
            client.sendall(data)


@contextmanager
def proxy_to(port, tls=None, own_port=0):
    with Proxy(port, tls, own_port) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.closing.set()
            proxy.shutdown()
