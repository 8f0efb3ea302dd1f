"""Tests pulls from the Hugging Face Hub, against a stand-in for it on loopback."""

import hashlib
import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants, hf_hub_url

from headrace_core.errors import BadInput, HeadraceError
from serve.weights import hub, ranges
from serve.weights.fetch import model_weights, open_source
from serve.weights.source import File, StoreUnreachable
from serve.weights.verify import BadFile
from tests.serve.weights.stub_s3 import asked_range, serving
from tests.serve.weights.test_cache import pull_to_cache
from tests.serve.weights.test_s3 import contents, ignore_progress
from tests.testbed.product import headrace

pytestmark = pytest.mark.heavy
URI = "hf://acme/model:refs/pr/1"
COMMIT = "c" * 40
FILES = {"config.json": b"{}", "model.safetensors": b"0123456789"}
BLOB_ID = "9e26dfeeb6e641a33dae4961196235bdb965b21b"  # from `git hash-object`
SHA256 = hashlib.sha256(FILES["model.safetensors"]).hexdigest()
REVISION_PATH = "/api/models/acme/model/revision/refs%2Fpr%2F1"
TREE_PATH = f"/api/models/acme/model/tree/{COMMIT}"
FILES_PATH = f"/acme/model/resolve/{COMMIT}/"
FIRST_PAGE = [
    {"type": "directory", "path": "docs", "oid": "tree-id"},
    {"type": "file", "path": "config.json", "size": 2, "oid": BLOB_ID},
]
LFS = {"oid": SHA256, "size": 10, "pointerSize": 130}
SECOND_PAGE = [{"type": "file", "path": "model.safetensors", "size": 10, "oid": "x", "lfs": LFS}]


class HubHandler(BaseHTTPRequestHandler):
    """Serves one model, unless `server.faults` maps the path to a fault.

    A fault is a status, the bytes of a body, "hang" or "close".
    """

    def do_GET(self):
        url = urlsplit(self.path)
        self.server.requests.append((url.path, self.headers["authorization"]))
        fault = self.server.faults.get(url.path)
        if fault == "hang":
            self.server.closing.wait()
        elif fault == "close":
            return
        elif isinstance(fault, bytes):
            self.respond(200, fault)
        elif fault:
            self.respond(fault, b"{}", {"retry-after": "300", "x-error-message": "Its words."})
        elif url.path == REVISION_PATH:
            self.respond(200, json.dumps({"id": "acme/model", "sha": COMMIT}).encode())
        elif url.path == TREE_PATH and url.query == "cursor=2":
            self.respond(200, json.dumps(SECOND_PAGE).encode())
        elif url.path == TREE_PATH:
            link = f'<{constants.ENDPOINT}{TREE_PATH}?cursor=2>; rel="next"'
            self.respond(200, json.dumps(FIRST_PAGE).encode(), {"link": link})
        elif url.path.startswith(FILES_PATH) and self.server.redirect:
            self.respond(*self.server.redirect(url.path.removeprefix(FILES_PATH)))
        elif url.path.startswith(FILES_PATH):
            self.respond(206, asked_range(self, FILES[url.path.removeprefix(FILES_PATH)]))
        else:
            self.respond(404, b"{}")

    def respond(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"content-length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.faults, server.requests, server.closing = {}, [], threading.Event()
        server.redirect = None  # turns a file's name into a status, a body and headers
        # The library derives these from its variables once, at import.
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        assert hf_hub_url("acme/model", "file").startswith(endpoint), "reads would leave loopback"
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("HF_TOKEN", "secret")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


def test_a_version_is_the_lfs_hash_or_else_the_blob_id(server):
    assert open_source(URI).list_files() == [
        File("config.json", 2, BLOB_ID),
        File("model.safetensors", 10, SHA256),
    ]


def test_files_are_read_by_range_from_the_listed_commit_with_the_token(server, monkeypatch):
    monkeypatch.setattr(ranges, "RANGE_BYTES", 4)
    assert contents(pull_to_cache(URI).folder) == FILES
    assert server.requests.count((f"{FILES_PATH}model.safetensors", "Bearer secret")) == 3
    assert {token for _, token in server.requests} == {"Bearer secret"}


def test_a_file_is_resolved_once_and_again_only_when_its_address_expires(server, monkeypatch):
    monkeypatch.setattr(ranges, "RANGE_BYTES", 1)
    resolved, tokens, served, lock = [], [], [], threading.Lock()

    def cdn(request):
        _, signature, name = request.path.split("/")
        with lock:
            tokens.append(request.headers["authorization"])
            if served.count(request.path) == 4 and signature == "1":
                return 403, {}, b"expired"
            served.append(request.path)
        return 206, {}, asked_range(request, FILES[name])

    def redirect(name):
        resolved.append(name)
        return 302, b"", {"location": f"http://{host}/{resolved.count(name)}/{name}"}

    server.redirect = redirect
    with serving(cdn) as host:
        assert contents(pull_to_cache(URI).folder) == FILES
    assert sorted(resolved) == ["config.json", "model.safetensors", "model.safetensors"]
    assert len(served) == 12 and set(tokens) == {None}


def test_the_hub_s_rate_limit_is_waited_out(server):
    asked_s, waits = [], []

    def limit_once(name):
        if name == "model.safetensors":
            asked_s.append(time.monotonic())
            if len(asked_s) == 1:
                return 429, b"", {"ratelimit": '"resolvers";r=0;t=1'}
        return 206, FILES[name]

    server.redirect = limit_once
    with model_weights(URI, ignore_progress, on_wait=waits.append) as weights:
        assert contents(weights.folder) == FILES
    assert len(asked_s) == 2 and asked_s[1] - asked_s[0] >= 1
    assert "answered 429" in waits[0].cause and waits[-1] is None


def test_each_file_is_checked_against_the_hub_s_hash(server):
    server.faults[f"{FILES_PATH}model.safetensors"] = b"0123456780"
    with pytest.raises(BadFile, match=rf"model\.safetensors of hf://acme/model .* gives {SHA256}"):
        pull_to_cache(URI)
    server.faults.clear()
    assert pull_to_cache(URI).checks == {"config.json": "git-sha1", "model.safetensors": "sha256"}


@pytest.mark.parametrize("path", [REVISION_PATH, TREE_PATH, f"{FILES_PATH}config.json"])
@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_missing_private_or_gated_model_is_bad_input(server, path, status):
    server.faults[path] = status
    with pytest.raises(BadInput, match=rf"{URI} was not found \({status}: Its words\.\)"):
        pull_to_cache(URI)


@pytest.mark.parametrize(("status", "is_mistake"), [(401, False), (403, False), (404, True)])
def test_a_listing_check_takes_no_refusal_for_a_mistake(server, tmp_path, status, is_mistake):
    server.faults[REVISION_PATH] = status
    options = "--for=vllm", "--link-dir=/mnt/models", f"--cause-file={tmp_path / 'cause'}"
    done = headrace("check-listing", *options, URI, env={"HF_ENDPOINT": constants.ENDPOINT})
    assert f"was not found ({status}" in done.stderr
    assert (done.returncode == os.EX_DATAERR) == (tmp_path / "cause").exists() == is_mistake


def test_a_name_that_the_hub_cannot_have_is_bad_input(server):
    with pytest.raises(BadInput, match="names no model"):
        pull_to_cache("hf://acme/a--b")


def test_another_client_error_is_no_outage(server):
    pull_to_cache(URI)
    server.faults[REVISION_PATH] = 400
    with pytest.raises(HeadraceError, match="answered 400"):
        pull_to_cache(URI)


@pytest.mark.parametrize("fault", [429, 503, "close"])
def test_an_outage_falls_back_to_the_cached_copy_without_retries(server, fault):
    cached = pull_to_cache(URI)
    server.faults[REVISION_PATH] = fault
    server.requests.clear()
    assert pull_to_cache(URI) == cached
    assert len(server.requests) == 1


@pytest.mark.parametrize("path", [REVISION_PATH, TREE_PATH])
@pytest.mark.parametrize("body", [b"<html>Sign in</html>", b'[{"type": "file"}]'])
def test_a_malformed_listing_is_an_outage(server, path, body):
    server.faults[path] = body
    with pytest.raises(StoreUnreachable, match="did not answer as the Hub does"):
        pull_to_cache(URI)


@pytest.mark.timeout(120)  # under the Retry-After of the 429
@pytest.mark.parametrize(
    ("path", "fault"), [(REVISION_PATH, "hang"), (TREE_PATH, "hang"), (TREE_PATH, 429)]
)
def test_a_listing_that_hangs_or_is_rate_limited_times_out(server, monkeypatch, path, fault):
    monkeypatch.setenv("HEADRACE_PULL_PATIENCE", "0")
    monkeypatch.setattr(hub, "_MIN_READ_TIMEOUT_S", 1)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 1)
    server.faults[path] = fault
    with pytest.raises(StoreUnreachable, match="did not answer: timed out"):
        pull_to_cache(URI)


def test_offline_mode_uses_only_the_cache(server, monkeypatch):
    cached = pull_to_cache(URI)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    server.requests.clear()
    assert pull_to_cache(URI) == cached
    with pytest.raises(StoreUnreachable, match="HF_HUB_OFFLINE is set"):
        pull_to_cache("hf://acme/other")
    assert server.requests == []


def test_a_revision_that_the_real_hub_lacks_is_named():
    with pytest.raises(BadInput, match=r"SmolLM2-135M-Instruct:no-such-branch was not found"):
        pull_to_cache("hf://HuggingFaceTB/SmolLM2-135M-Instruct:no-such-branch")


def test_an_address_may_name_one_gguf_model_of_a_repository(server):
    paths = ["a-Q4.gguf", "Q8/a-00001-of-00002.gguf", "Q8/a-00002-of-00002.gguf", "README.md"]
    tree = [{"type": "file", "path": path, "size": 2, "oid": BLOB_ID} for path in paths]
    server.faults[TREE_PATH] = json.dumps(tree).encode()
    source = open_source(f"hf://acme/model/{paths[1]}:refs/pr/1")
    assert [file.path for file in source.list_files()] == paths[1:3]
    with pytest.raises(BadInput, match=r"hf://acme/model has no file a-Q5\.gguf"):
        open_source("hf://acme/model/a-Q5.gguf:refs/pr/1").list_files()
