"""Tests how a registry is reached and logged in to."""

import base64
import json
import os
import ssl
from urllib.parse import parse_qs, urlsplit

import pytest
import trustme

from headrace_core.errors import BadInput
from manifests.parse.uri import parse_uri
from manifests.stores.image import DOCKER_HUB_HOSTS
from manifests.stores.logins import LOGINS_VARIABLE, find_logins, login_server
from serve.weights.image.source import ImageSource
from serve.weights.source import StoreUnreachable
from tests.serve.weights.stub_s3 import serving
from tests.serve.weights.test_cache import pull_to_cache
from tests.serve.weights.test_image import FILES, MODEL
from tests.serve.weights.test_s3 import contents
from tests.testbed.proxy import proxy_to
from tests.testbed.registries import PASSWORD, USER, docker_config

BASIC = "Basic " + base64.b64encode(f"{USER}:{PASSWORD}".encode()).decode()


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    return tmp_path / "config.json"


@pytest.mark.parametrize(
    ("key", "applies"),
    [
        ("r.example.com", True),
        ("https://r.example.com/v1/", True),
        ("*.example.com", True),
        ("r.example.com/team", True),
        ("r.example.com/te", False),
        ("r.example.com:5000", False),
        ("*.com", False),
        ("r.example.com.other", False),
        ("example.com", False),
    ],
)
def test_a_login_applies_only_to_its_registry_and_path(key, applies):
    auths = {key: {"username": "u", "password": "p"}}
    assert bool(find_logins(auths, parse_uri("oci://r.example.com/team/m"))) == applies


@pytest.mark.parametrize("host", ["", *(f"{host}/" for host in DOCKER_HUB_HOSTS)])
def test_every_name_of_docker_hub_leads_to_its_api_and_its_login(host):
    api = DOCKER_HUB_HOSTS[-1]
    uri = parse_uri(f"oci://{host}team/m:1")
    assert uri.image == f"{host}team/m:1"  # a node completes it by its own settings
    assert ImageSource(uri).name == f"oci://{api}/team/m:1"
    assert parse_uri(f"oci://{host}m").completed().name == f"{api}/library/m"
    auths = {login_server(uri): {"username": "u", "password": "p"}}
    assert find_logins(auths, uri) == [("u", "p")]
    assert not find_logins(auths, parse_uri("oci://r.example.com/team/m"))
    assert not find_logins({"r.example.com": {"username": "u"}}, uri)


def test_each_login_is_tried_in_turn(private_registry, config, monkeypatch):
    uri, host = private_registry.push(MODEL), private_registry.host
    monkeypatch.setenv(LOGINS_VARIABLE, json.dumps({parse_uri(uri).name: [[USER, "hidden"]]}))
    with pytest.raises(BadInput, match=f"refused .401.*imagePullSecrets.*login {host}") as refusal:
        pull_to_cache(uri)
    assert "hidden" not in str(refusal.value)
    config.write_text(docker_config(host))
    assert contents(pull_to_cache(uri).folder) == FILES


def test_a_credential_helper_is_asked(private_registry, config, monkeypatch, tmp_path):
    login = json.dumps({"Username": USER, "Secret": PASSWORD})
    helper = tmp_path / "docker-credential-test"
    helper.write_text(
        f"#!/bin/sh\n[ \"$1 $(cat)\" = 'get {private_registry.host}' ] && echo '{login}'"
    )
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    config.write_text(json.dumps({"auths": {private_registry.host: {}}, "credsStore": "test"}))
    assert contents(pull_to_cache(private_registry.push(MODEL)).folder) == FILES


@pytest.mark.parametrize("text", ["hidden", "[]", '{"auths": {"HOST": {"auth": "hidden"}}}'])
def test_a_broken_config_is_named_and_not_quoted(private_registry, config, text):
    config.write_text(text.replace("HOST", private_registry.host))
    with pytest.raises(BadInput, match=r"config\.json is no Docker config") as refusal:
        pull_to_cache(private_registry.push(MODEL))
    assert "hidden" not in str(refusal.value)


@pytest.mark.parametrize(
    ("entry", "proof"),
    [
        ({}, None),
        ({"username": USER, "password": PASSWORD}, BASIC),
        ({"identitytoken": "refresh"}, "refresh"),
    ],
)
def test_a_token_is_renewed_and_does_not_follow_a_redirect(registry, config, entry, proof):
    repository = registry.repository()
    repository.image(MODEL)
    tokens, at_storage = [], []

    def storage(request):
        at_storage.append(request.headers["authorization"])
        return 200, {}, registry.http.get(request.path).content

    def front(request):
        if request.path.startswith("/token"):
            form = request.rfile.read(int(request.headers["content-length"] or 0)).decode()
            fields = parse_qs(form or urlsplit(request.path).query)
            shown = fields.get("refresh_token", [request.headers["authorization"]])[0]
            if (shown, fields["scope"]) != (proof, [f"repository:{repository.name}:pull"]):
                return 401, {}, b""
            tokens.append(f"token-{len(tokens)}")
            return 200, {}, json.dumps({"access_token": tokens[-1]}).encode()
        is_blob = "/blobs/" in request.path
        if request.headers["authorization"] != f"Bearer token-{int(is_blob)}":  # the first expires
            return 401, {"www-authenticate": f'Bearer realm="http://{host}/token",service="s"'}, b""
        if is_blob:
            return 307, {"location": f"http://{storage_host}{request.path}"}, b""
        accept = {"accept": request.headers["accept"]}
        return 200, {}, registry.http.get(request.path, headers=accept).content

    with serving(storage) as storage_host, serving(front) as host:
        config.write_text(json.dumps({"auths": {host: entry}}))
        assert contents(pull_to_cache(repository.uri(host=host)).folder) == FILES
    assert (len(tokens), at_storage) == (2, [None])


@pytest.mark.parametrize(
    ("status", "body", "message"),
    [
        (200, b"<html>", "did not answer as a registry does"),
        (503, b"", "answered 503"),
        (429, b'{"errors": [{"message": "a limit"}]}', "it says: a limit"),
    ],
)
def test_a_server_that_is_no_working_registry_counts_as_an_outage(
    status, body, message, monkeypatch
):
    monkeypatch.setenv("HEADRACE_PULL_PATIENCE", "0")
    with (
        serving(lambda request: (status, {}, body)) as host,
        pytest.raises(StoreUnreachable, match=message),
    ):
        pull_to_cache(f"oci://{host}/m")


def test_a_private_ca_must_be_named(registry, tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    repository = registry.repository()
    repository.image(MODEL)
    with proxy_to(registry.port, tls) as proxy:
        with pytest.raises(StoreUnreachable, match="for a private CA, set SSL_CERT_FILE"):
            pull_to_cache(repository.uri(host=proxy.address))
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        assert contents(pull_to_cache(repository.uri(host=proxy.address)).folder) == FILES
