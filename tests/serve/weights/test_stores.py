"""Tests Google Cloud Storage and Azure Blob Storage on their emulators, with explicit logins."""

import base64
import json
import random
import time
from datetime import UTC, datetime, timedelta
from urllib.parse import parse_qs, urlsplit

import httpx
import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from headrace_core.errors import BadInput, HeadraceError
from serve.weights.fetch import model_weights, open_source, pull
from serve.weights.ranges import RANGE_BYTES
from serve.weights.source import SourceChanged, StoreBusy, StoreUnreachable
from tests.testbed import stores
from tests.testbed.proxy import proxy_to
from tests.testbed.stores import AZURE_ACCOUNT, AZURE_KEY, web_server

pytestmark = pytest.mark.heavy
BIG = random.Random(0).randbytes(RANGE_BYTES + 1000)
MODEL = {"config.json": b"{}", "pytorch_model.bin": b"weights"}


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return stores.Certificates(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def gcs_server(tmp_path_factory):
    with stores.running_gcs(tmp_path_factory.mktemp("gcs")) as server:
        yield server


@pytest.fixture(scope="module")
def azure_server(tmp_path_factory, certificates):
    with stores.running_azure(tmp_path_factory.mktemp("azure"), certificates) as server:
        yield server


@pytest.fixture
def setenv(monkeypatch):
    return lambda variables: [monkeypatch.setenv(*item) for item in variables.items()]


@pytest.fixture
def gcs(gcs_server, setenv):
    setenv(gcs_server.env)
    return gcs_server


@pytest.fixture
def azure(azure_server, setenv):
    setenv(azure_server.env)
    return azure_server


@pytest.fixture(params=["gcs", "azure"])
def store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def pulled(tmp_path_factory):
    def pull_contents(uri):
        weights = pull(uri, tmp_path_factory.mktemp("pulled"), lambda done, total: None)
        return {file.path: (weights.folder / file.path).read_bytes() for file in weights.files}

    return pull_contents


def put_model(store, files=MODEL, **options):
    root = store.new_root(**options)
    store.put(root, {f"m/{path}": content for path, content in files.items()})
    return root


def test_a_prefix_is_read_as_a_folder_by_ranges_and_verified(store, tmp_path):
    files = MODEL | {"pytorch_model.bin": BIG, "sub/é +x#1?.txt": b"odd"}
    root = put_model(store, files)
    store.put(root, {"m-v2/config.json": b"other"})
    weights = pull(f"{root}/m", tmp_path / "m", lambda done, total: None)
    assert {f.path: (weights.folder / f.path).read_bytes() for f in weights.files} == files
    assert weights.checks["pytorch_model.bin"] in ("md5", "crc32c")


def test_a_single_object_is_read_alone(store, pulled):
    root = put_model(store, {"a b.gguf": b"one", "a b.gguf.old": b"two"})
    assert pulled(f"{root}/m/a b.gguf") == {"a b.gguf": b"one"}


def test_a_wrong_address_is_named(store):
    root = store.new_root()
    with pytest.raises(BadInput, match=f"nothing is stored under {root}/absent"):
        open_source(f"{root}/absent").list_files()
    with pytest.raises(BadInput, match="answered 404"):
        open_source(f"{root}-absent/m").list_files()


def test_a_blob_that_is_replaced_is_never_mixed_with_its_old_version(azure):
    root = put_model(azure)
    source = open_source(f"{root}/m")
    old = max(source.list_files())
    azure.put(root, {"m/pytorch_model.bin": b"changed"})
    with pytest.raises(SourceChanged):
        list(source.read(old, 2, 5))
    new = max(source.list_files())
    assert new.version != old.version
    assert b"".join(source.read(new, 2, 5)) == b"ang"


def test_a_google_object_that_is_replaced_fails_its_hash_if_the_server_ignores_generations(
    gcs, tmp_path
):
    root = put_model(gcs)

    def replace_at_the_start(done, total):
        if not done:
            gcs.put(root, {"m/pytorch_model.bin": b"changed"})

    with pytest.raises(HeadraceError, match=r"pytorch_model\.bin .*(crc32c|md5)"):
        pull(f"{root}/m", tmp_path / "m", replace_at_the_start)
    assert not (tmp_path / "m").exists()


def test_a_cached_model_serves_while_the_store_is_away(gcs, setenv):
    uri = f"{put_model(gcs)}/m"
    with proxy_to(gcs.port) as proxy:
        setenv({"STORAGE_EMULATOR_HOST": proxy.address})
        with model_weights(uri, lambda done, total: None) as first:
            pass
    with model_weights(uri, lambda done, total: None) as second:
        assert second.folder == first.folder


def test_a_broken_connection_goes_on_where_it_ended(gcs, setenv, pulled):
    uri = f"{put_model(gcs, {'a.gguf': BIG[: 4 << 20]})}/m"
    with proxy_to(gcs.port) as proxy:
        setenv({"STORAGE_EMULATOR_HOST": proxy.address})
        proxy.faults, proxy.fault_after_bytes = ["close"], 3 << 20
        assert pulled(uri) == {"a.gguf": BIG[: 4 << 20]}
    assert not proxy.faults
    assert proxy.bytes_down < 5 << 20


@pytest.fixture
def google_api(setenv):
    """Stands for what the emulator lacks: tokens, pages and errors."""
    with web_server() as server:
        setenv({"STORAGE_EMULATOR_HOST": server.url})
        yield server


@pytest.fixture(scope="module")
def private_key():
    return rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )


def google_key(private_key, server):
    key = {"type": "service_account", "client_email": "reader@example.test"}
    return json.dumps(
        key | {"private_key": private_key.decode(), "token_uri": f"{server.url}/token"}
    )


@pytest.mark.parametrize("as_file", [False, True])
def test_google_s_key_gives_a_token_that_is_renewed_when_it_expires(
    gcs, google_api, private_key, as_file, setenv, tmp_path, pulled
):
    lifetimes_s = [1, 3600]

    def check_token(request):
        if request.path == "/token":
            token = {"access_token": f"t{lifetimes_s[0]}", "expires_in": lifetimes_s.pop(0)}
            return 200, {}, json.dumps(token).encode()
        answer = httpx.get(gcs.url + request.path)
        return answer.status_code, {}, answer.content

    google_api.intercept, key = check_token, google_key(private_key, google_api)
    (tmp_path / "key").write_text(key)
    setenv(
        {"GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path / "key")}
        if as_file
        else {"GOOGLE_APPLICATION_CREDENTIALS_JSON": key}
    )
    assert pulled(f"{put_model(gcs)}/m") == MODEL
    tokens = [r.headers["authorization"] for r in google_api.requests if r.command == "GET"]
    assert tokens == ["Bearer t1", "Bearer t3600", "Bearer t3600"]


def test_a_google_key_that_is_wrong_is_named_and_not_quoted(google_api, private_key, setenv):
    google_api.intercept = lambda request: (400, {}, b'{"error": "invalid_grant"}')
    setenv({"GOOGLE_APPLICATION_CREDENTIALS_JSON": google_key(private_key, google_api)})
    with pytest.raises(HeadraceError, match="invalid_grant") as refusal:
        open_source("gs://b/m").list_files()
    assert not isinstance(refusal.value, StoreUnreachable)
    for key in ("hidden", '["hidden"]', '{"type": "service_account", "private_key": "hidden"}'):
        setenv({"GOOGLE_APPLICATION_CREDENTIALS_JSON": key})
        with pytest.raises(BadInput, match="Google's key cannot be used") as refusal:
            open_source("gs://b/m").list_files()
        assert "hidden" not in str(refusal.value)


def test_google_s_errors_keep_their_reason(google_api):
    denial = (
        b'{"error": {"code": 403, "message": "a@b does not have storage.objects.list access."}}'
    )
    google_api.intercept = lambda request: (403, {}, denial)
    with pytest.raises(HeadraceError, match=r"objects\.list access; .*Storage Object Viewer"):
        open_source("gs://b/m").list_files()
    google_api.intercept = lambda request: (429, {"retry-after": 7}, b"")
    with pytest.raises(StoreBusy) as busy:
        open_source("gs://b/m").list_files()
    assert busy.value.retry_after_s == 7
    google_api.intercept = lambda request: (200, {}, b"<html>a proxy's page</html>")
    with pytest.raises(StoreUnreachable, match="malformed"):
        open_source("gs://b/m").list_files()


def test_every_page_of_google_s_listing_is_read(google_api):
    item = {"size": "1", "generation": "5", "crc32c": "AAAAAQ=="}
    pages = {
        None: {"items": [item | {"name": "m/"}, item | {"name": "m/a"}], "nextPageToken": "x+="},
        "x+=": {"items": [item | {"name": "m/b", "contentEncoding": "gzip"}]},
    }

    def answer(request):
        (token,) = parse_qs(urlsplit(request.path).query).get("pageToken", [None])
        return 200, {}, json.dumps(pages[token]).encode()

    google_api.intercept = answer
    source = open_source("gs://b/m")
    composed, zipped = source.list_files()
    assert [(c.algorithm, c.hex) for c in source.checksums(composed)] == [("crc32c", "00000001")]
    google_api.intercept = lambda request: (404, {}, b"")  # as for a generation that is replaced
    with pytest.raises(SourceChanged):
        list(source.read(composed, 0, 1))
    assert google_api.requests[-1].path.endswith("/o/m%2Fa?alt=media&generation=5")
    with pytest.raises(BadInput, match="gs://b/m/b is stored with gzip encoding"):
        list(source.read(zipped, 0, 1))


def test_every_page_of_azure_s_listing_is_read_without_its_folders(setenv):
    def blob(name, more=""):
        size = "<Properties><Content-Length>1</Content-Length><Etag>0x1</Etag></Properties>"
        return f"<Blob>{name}{size}{more}</Blob>"

    folder = blob("<Name>m/d</Name>", "<Metadata><hdi_isfolder>true</hdi_isfolder></Metadata>")
    first = f"<Blobs>{folder}{blob('<Name>m/d/a</Name>')}</Blobs><NextMarker>2!x</NextMarker>"
    second = "<Blobs>" + blob('<Name Encoded="true">m%2Fb</Name>') + "</Blobs><NextMarker/>"
    with web_server() as server:
        setenv({"AZURE_STORAGE_SERVICE_ENDPOINT": server.url})
        server.intercept = lambda request: (
            200,
            {},
            "\ufeff<EnumerationResults>{}</EnumerationResults>".format(
                second if "marker=2%21x" in request.path else first
            ).encode(),
        )
        files = open_source("https://a.blob.core.windows.net/c/m").list_files()
    assert [file.path for file in files] == ["d/a", "b"]


def test_azure_refuses_a_wrong_key_and_serves_a_public_container_without_one(azure, setenv, pulled):
    private, public = put_model(azure), put_model(azure, public_access="container")
    setenv({"AZURE_STORAGE_ACCESS_KEY": base64.b64encode(b"wrong").decode()})
    with pytest.raises(HeadraceError, match="InvalidAuthenticationInfo"):
        pulled(f"{private}/m")
    setenv({"AZURE_STORAGE_ACCESS_KEY": "not base64"})
    with pytest.raises(BadInput, match="credentials are malformed"):
        pulled(f"{private}/m")
    setenv({"AZURE_STORAGE_ACCESS_KEY": ""})
    assert pulled(f"{public}/m") == MODEL
    with pytest.raises(HeadraceError, match=r"answered 403: .*AZURE_STORAGE_ACCESS_KEY"):
        pulled(f"{private}/m")


def test_a_signature_in_the_address_opens_a_container_or_one_blob(azure, setenv, pulled):
    from azure.storage.blob import generate_blob_sas, generate_container_sas

    root = put_model(azure)
    setenv({"AZURE_STORAGE_ACCESS_KEY": ""})
    names = AZURE_ACCOUNT, root.rpartition("/")[2]
    terms = {"account_key": AZURE_KEY, "expiry": datetime.now(UTC) + timedelta(days=1)}
    assert pulled(f"{root}/m?{generate_container_sas(*names, permission='rl', **terms)}") == MODEL
    signature = generate_blob_sas(*names, "m/config.json", permission="r", **terms)
    assert pulled(f"{root}/m/config.json?{signature}") == {"config.json": b"{}"}
    with pytest.raises(HeadraceError, match="answered 403") as refusal:
        pulled(f"{root}/m?{signature}")
    assert "sig=" not in str(refusal.value)


def test_a_blob_that_does_not_match_its_md5_is_refused(azure, pulled):
    from azure.storage.blob import ContentSettings

    root = put_model(azure)
    blob = azure.container(root).get_blob_client("m/pytorch_model.bin")
    blob.set_http_headers(ContentSettings(content_md5=bytearray(16)))
    with pytest.raises(HeadraceError, match=r"pytorch_model\.bin .*md5"):
        pulled(f"{root}/m")


@pytest.fixture
def entra(certificates, setenv):
    """Stands for Microsoft's login service, which knows one secret and one federated token."""
    now_s = int(time.time())
    claims = {"aud": "https://storage.azure.com", "iss": "https://sts.windows.net/tenant/"}
    claims |= {"iat": now_s - 60, "nbf": now_s - 60, "exp": now_s + 86400}
    parts = [json.dumps(part).encode() for part in ({"alg": "HS256"}, claims, "signature")]
    token = b".".join(base64.urlsafe_b64encode(part).rstrip(b"=") for part in parts).decode()

    def answer(request):
        base, form = f"{server.url}/tenant", parse_qs(request.body.decode())
        if request.command == "GET":
            content = {"authorization_endpoint": f"{base}/a", "token_endpoint": f"{base}/token"}
            return 200, {}, json.dumps(content | {"issuer": f"{base}/v2.0"}).encode()
        if ["right"] not in (form.get("client_secret"), form.get("client_assertion")):
            return 401, {}, b'{"error": "invalid_client", "error_description": "AADSTS7000215"}'
        content = {"access_token": token, "token_type": "Bearer", "expires_in": 86400}
        return 200, {"content-type": "application/json"}, json.dumps(content).encode()

    with web_server(certificates.for_server()) as server:
        server.intercept = answer
        setenv({"AZURE_AUTHORITY_HOST": server.url, "REQUESTS_CA_BUNDLE": certificates.ca_file})
        yield server


@pytest.mark.parametrize("login", ["AZURE_CLIENT_SECRET", "AZ_CLIENT_SECRET", "federated"])
def test_an_azure_client_logs_in_once_and_wins_over_a_key(
    azure, entra, login, setenv, tmp_path, pulled
):
    root = put_model(azure)
    (tmp_path / "token").write_text("right")
    is_federated = login == "federated"
    setenv(
        {"AZURE_FEDERATED_TOKEN_FILE": str(tmp_path / "token")}
        if is_federated
        else {login: "right"}
    )
    setenv(
        {"AZURE_TENANT_ID": "tenant", "AZURE_CLIENT_ID": "c", "AZURE_STORAGE_ACCESS_KEY": "AAAA"}
    )
    assert pulled(f"{root}/m") == MODEL
    assert [request.command for request in entra.requests].count("POST") == 1


def test_a_wrong_azure_secret_is_named_and_an_outage_of_the_login_is_waited_for(
    azure, entra, setenv
):
    uri = f"{put_model(azure)}/m"
    setenv({"AZURE_CLIENT_SECRET": "wrong", "AZURE_TENANT_ID": "tenant", "AZURE_CLIENT_ID": "c"})
    with pytest.raises(HeadraceError, match="AADSTS7000215") as refusal:
        open_source(uri).list_files()
    assert not isinstance(refusal.value, StoreUnreachable)
    answer = entra.intercept
    entra.intercept = lambda request: (
        (503, {}, b"") if request.command == "POST" else answer(request)
    )
    with pytest.raises(StoreUnreachable, match="cannot get Azure's token"):
        open_source(uri).list_files()
