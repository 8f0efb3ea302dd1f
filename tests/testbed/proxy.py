"""A TCP proxy in front of a local server, to count bytes, add TLS, or break off a body."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True
    allow_reuse_address = True
    request_queue_size = 64

    def __init__(self, upstream_port, tls, port):
        super().__init__(("127.0.0.1", port), _Connection)
        self.upstream_port, self.tls = upstream_port, tls
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.lock = threading.Lock()
        self.bytes_down = 0
        self.faults = []  # "stall" or "close", each used on one connection
        self.fault_after_bytes = 100_000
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
        sent = 0
        while True:
            readable, _, _ = select.select([client, upstream], [], [])
            if not (data := readable[0].recv(65536)):
                return
            if readable[0] is client:
                upstream.sendall(data)
                continue
            sent += len(data)
            with proxy.lock:
                proxy.bytes_down += len(data)
                fault = sent > proxy.fault_after_bytes and proxy.faults and proxy.faults.pop()
            if fault:
                proxy.on_fault()
                if fault == "stall":
                    proxy.closing.wait()
                return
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
