"""Loopback servers that play back what the release stored or sent, and note what is asked."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import yaml


@contextmanager
def serving(answer):
    """Yields the URL of a server that calls `answer(method, path, query, body)`."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            url = urlsplit(self.path)
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            status, content = answer(self.command, url.path, dict(parse_qsl(url.query)), body)
            self.send_response(status)
            self.send_header("content-length", str(len(content)))
            with suppress(ConnectionError):  # a gateway is killed in the middle of its poll
                self.end_headers()
                self.wfile.write(content)

        do_GET = do_PUT = respond

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Bucket:
    """The S3 bucket `models`, whose objects are small enough to be read in one range."""

    def __init__(self, objects):
        self.objects, self.reads, self.listed = objects, [], False

    def __call__(self, method, path, query, body):
        if key := path.removeprefix("/models").lstrip("/"):
            self.reads.append(key)
            return 206, self.objects[key]
        self.listed = True
        rows = "".join(
            f"<Contents><Key>{key}</Key><Size>{len(content)}</Size>"
            f'<ETag>"{hashlib.md5(content).hexdigest()}"</ETag></Contents>'
            for key, content in self.objects.items()
        )
        return 200, f"<ListBucketResult>{rows}</ListBucketResult>".encode()


class ApiServer:
    """Gets, lists and replaces Kubernetes objects. No controller acts on them."""

    def __init__(self, objects):
        self.objects = {self._path(item): item for item in objects}

    def __call__(self, method, path, query, body):
        if method == "PUT":
            self.objects[path] = json.loads(body)
        if path in self.objects:
            return 200, json.dumps(self.objects[path]).encode()
        if not path.endswith(("/configmaps", "/jobs", "/pods", "/nodes", "autoscalers")):
            return 404, b'{"message": "not found"}'
        label, _, value = query.get("labelSelector", "").partition("=")
        items = [
            item
            for at, item in self.objects.items()
            if at.startswith(f"{path}/")
            and label in item["metadata"]["labels"]
            and value in ("", item["metadata"]["labels"][label])
        ]
        return 200, json.dumps({"metadata": {}, "items": items}).encode()

    @contextmanager
    def reachable(self, folder):
        """Yields the environment in which `headrace` talks to this server."""
        with serving(self) as url:
            config = {
                "current-context": "stub",
                "clusters": [{"name": "stub", "cluster": {"server": url}}],
                "users": [{"name": "stub", "user": {"token": "none"}}],
                "contexts": [{"name": "stub", "context": {"cluster": "stub", "user": "stub"}}],
            }
            (folder / "kubeconfig").write_text(yaml.safe_dump(config))
            yield {"KUBECONFIG": str(folder / "kubeconfig")}

    @staticmethod
    def _path(item):
        version, metadata = item["apiVersion"], item["metadata"]
        root = f"/apis/{version}" if "/" in version else f"/api/{version}"
        scope = f"/namespaces/{metadata['namespace']}" if "namespace" in metadata else ""
        return f"{root}{scope}/{item['kind'].lower()}s/{metadata['name']}"
