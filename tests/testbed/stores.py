"""Runs emulators of Google Cloud Storage and Azure Blob Storage, and a web server, on loopback."""

import base64
import os
import re
import ssl
import subprocess
import sys
import threading
import uuid
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
import trustme

from tests.testbed import TESTBED
from tests.testbed.waiting import free_port, wait_until

AZURITE = TESTBED / "azurite/node_modules/.bin/azurite-blob"
AZURE_ACCOUNT, AZURE_KEY = "models", base64.b64encode(b"test-account-key").decode()


@contextmanager
def _process(command, folder, env=None):
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            command, cwd=folder, env=os.environ | (env or {}), stdout=log, stderr=log
        )
    try:
        yield
    finally:
        process.kill()
        process.wait(timeout=60)


class Gcs:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.env = {"STORAGE_EMULATOR_HOST": self.url}
        self._http = httpx.Client(base_url=self.url)

    def new_root(self):
        """Makes a bucket, and returns its address."""
        name = f"b-{uuid.uuid4().hex[:12]}"
        self._http.post("/storage/v1/b", json={"name": name}).raise_for_status()
        return f"gs://{name}"

    def put(self, root, objects):
        for name, content in objects.items():
            self._http.post(
                f"/upload/storage/v1/b/{root.removeprefix('gs://')}/o",
                params={"uploadType": "media", "name": name},
                headers={"content-type": "application/octet-stream"},
                content=content,
            ).raise_for_status()


@contextmanager
def running_gcs(folder):
    gcs = Gcs(free_port())
    options = ["--host=127.0.0.1", f"--port={gcs.port}", "--in-memory", "--quiet"]
    with _process([sys.executable, "-m", "gcp_storage_emulator", "start", *options], folder):
        wait_until(lambda: httpx.get(gcs.url).is_success, "the Google storage emulator")
        yield gcs


class Certificates:
    """A private CA, and its certificate for 127.0.0.1."""

    def __init__(self, folder):
        authority = trustme.CA()
        self.ca_file, self.server_file = str(folder / "ca.pem"), str(folder / "server.pem")
        authority.cert_pem.write_to_path(self.ca_file)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
            self.server_file
        )

    def for_server(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.server_file)
        return context


class Azure:
    """Azurite, which checks keys and signatures, and a token's audience and dates."""

    def __init__(self, port, certificates):
        from azure.storage.blob import BlobServiceClient

        self.url = f"https://127.0.0.1:{port}/{AZURE_ACCOUNT}"
        self.env = {
            "AZURE_STORAGE_SERVICE_ENDPOINT": self.url,
            "AZURE_STORAGE_ACCESS_KEY": AZURE_KEY,
            "SSL_CERT_FILE": certificates.ca_file,
        }
        self._client = BlobServiceClient(
            self.url,
            {"account_name": AZURE_ACCOUNT, "account_key": AZURE_KEY},
            api_version="2023-11-03",
            connection_verify=certificates.ca_file,
        )

    def new_root(self, **options):
        """Makes a container, and returns its address."""
        name = f"c-{uuid.uuid4().hex[:12]}"
        self._client.create_container(name, **options)
        return f"https://{AZURE_ACCOUNT}.blob.core.windows.net/{name}"

    def container(self, root):
        return self._client.get_container_client(root.rpartition("/")[2])

    def put(self, root, objects, **options):
        for name, content in objects.items():
            self.container(root).upload_blob(name, content, overwrite=True, **options)


@contextmanager
def running_azure(folder, certificates):
    if not AZURITE.exists():
        pytest.skip("needs Azurite: tests/testbed/install.sh azurite")
    port = free_port()
    command = [AZURITE, "--blobHost", "127.0.0.1", "--blobPort", str(port), "--oauth", "basic"]
    command += ["--cert", certificates.server_file, "--key", certificates.server_file]
    command += ["--disableTelemetry", "--inMemoryPersistence", "--silent"]
    with _process(command, folder, {"AZURITE_ACCOUNTS": f"{AZURE_ACCOUNT}:{AZURE_KEY}"}):
        azure = Azure(port, certificates)
        trust = ssl.create_default_context(cafile=certificates.ca_file)
        wait_until(lambda: httpx.get(azure.url, verify=trust), "Azurite")
        yield azure


class WebServer(ThreadingHTTPServer):
    """Serves `files` by their paths, unless `intercept(request)` returns an answer of its own."""

    request_queue_size = 256

    def __init__(self, tls):
        super().__init__(("127.0.0.1", 0), _WebHandler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.files, self.headers, self.serves_ranges = {}, {"etag": '"1"'}, True
        self.intercept = lambda request: None  # or (status, headers, body)
        self.requests = []

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), OSError):  # a client may hang up, or refuse the CA
            super().handle_error(request, client_address)


class _WebHandler(BaseHTTPRequestHandler):
    def answer(self):
        self.body = self.rfile.read(int(self.headers.get("content-length", 0)))
        self.server.requests.append(self)
        status, headers, body = self.server.intercept(self) or self._file()
        self.send_response(status)
        for name, value in ({"content-length": len(body)} | headers).items():
            self.send_header(name, str(value))
        with suppress(OSError):
            self.end_headers()
            self.wfile.write(body)

    do_GET = do_POST = answer

    def _file(self):
        server = self.server
        if (content := server.files.get(self.path.partition("?")[0])) is None:
            return 404, {}, b""
        asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("range", ""))
        if not asked or not server.serves_ranges:
            return 200, server.headers, content
        headers = server.headers | {"content-range": f"bytes {asked[1]}-{asked[2]}/{len(content)}"}
        return 206, headers, content[int(asked[1]) : int(asked[2]) + 1]

    def log_message(self, *args):
        pass


@contextmanager
def web_server(tls=None):
    with WebServer(tls) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
