"""Stands in for an S3 server that misbehaves in ways that a real one cannot be told to."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit


@contextmanager
def serving(answer):
    """Runs a server whose `answer` turns a request into a status, headers and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self)
            self.send_response(status)
            for name, value in (headers | {"content-length": len(body)}).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

        do_POST = do_HEAD = do_GET

        def handle(self):
            if self.request.recv(1, 2) == b"\x16":  # it peeks, and refuses a TLS handshake at once
                self.request.recv(65536)
                self.request.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            else:
                super().handle()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def asked_range(request, body):
    first, last = map(int, request.headers["range"].removeprefix("bytes=").split("-"))
    return body[first : last + 1]


def s3_error(status, code, message, headers=None):
    body = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return status, headers or {}, body.encode()


class StubS3:
    """Serves `objects` at `URI`. `fault` may turn an object's name, or "", into another answer."""

    URI = "s3://stub/m"

    def __init__(self):
        self.objects, self.etags, self.headers, self.reads = {}, {}, {}, []
        self.fault = lambda name: None

    def __call__(self, request):
        name = unquote(urlsplit(request.path).path).removeprefix("/stub").removeprefix("/m/")
        if name and request.command == "GET":
            self.reads.append(name)
        if answer := self.fault(name):
            return answer
        if not name:
            rows = "".join(
                f"<Contents><Key>m/{key}</Key><Size>{len(body)}</Size><ETag>{self._etag(key)}</ETag>"
                "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
                for key, body in self.objects.items()
            )
            return 200, {}, f"<ListBucketResult>{rows}</ListBucketResult>".encode()
        if request.command == "HEAD":
            return 200, self.headers, self.objects[name]
        return 206, self.headers, asked_range(request, self.objects[name])

    def _etag(self, name):
        return self.etags.get(name) or hashlib.md5(self.objects[name]).hexdigest()
