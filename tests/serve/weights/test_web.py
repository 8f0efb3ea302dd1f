"""Tests a file on a web server, and the unpacking of an archive."""

import gzip
import hashlib
import io
import json
import random
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace_core.errors import BadInput, HeadraceError
from serve.weights import ranges
from serve.weights.fetch import model_weights, open_source, pull
from serve.weights.listing import call_with_deadline
from serve.weights.ranges import RANGE_BYTES
from serve.weights.single_stream import SingleStream
from serve.weights.source import SourceChanged
from tests.testbed.stores import Certificates, web_server

pytestmark = pytest.mark.heavy

BIG = random.Random(0).randbytes(RANGE_BYTES + 1000)
MODEL = {"config.json": b"{}", "pytorch_model.bin": b"weights"}


def ignore_progress(done, total):
    pass


@pytest.fixture
def web():
    with web_server() as server:
        server.files["/a.gguf"] = b"weights"
        yield server


@pytest.fixture
def pulled(tmp_path):
    def pull_contents(uri):
        weights = pull(uri, tmp_path / "out", ignore_progress)
        return {file.path: (weights.folder / file.path).read_bytes() for file in weights.files}

    return pull_contents


def cached(uri):
    with model_weights(uri, ignore_progress) as weights:
        return weights


def test_a_file_arrives_by_ranges_over_tls_from_a_trusted_server(tmp_path, monkeypatch, pulled):
    certificates = Certificates(tmp_path)
    with web_server(certificates.for_server()) as web:
        web.files["/my%20model.gguf"] = BIG
        with pytest.raises(HeadraceError, match=r"is not trusted .*SSL_CERT_FILE$"):
            pulled(f"{web.url}/my%20model.gguf")
        monkeypatch.setenv("SSL_CERT_FILE", certificates.ca_file)
        assert pulled(f"{web.url}/my%20model.gguf") == {"my model.gguf": BIG}
    asked = sorted(request.headers["range"] for request in web.requests)
    assert asked[1:] == [f"bytes=0-{RANGE_BYTES - 1}", f"bytes={RANGE_BYTES}-{len(BIG) - 1}"]


def test_a_server_without_ranges_sends_the_file_whole(web, pulled):
    web.files["/a.gguf"], web.serves_ranges = BIG, False
    assert pulled(f"{web.url}/a.gguf") == {"a.gguf": BIG}


def test_a_pull_from_a_server_without_ranges_can_be_stopped(web, tmp_path, monkeypatch):
    monkeypatch.setattr(ranges, "RANGE_BYTES", 1 << 20)
    web.files["/a.gguf"], web.serves_ranges = BIG, False

    def stop(done, total):
        if done:
            raise HeadraceError("stopped")

    def stopped_pull():
        pull(f"{web.url}/a.gguf", tmp_path / "out", stop)

    with pytest.raises(HeadraceError, match="stopped"):
        call_with_deadline(stopped_pull, 120)


def test_a_reader_can_stop_before_the_stream_is_opened_and_while_it_skips():
    unread = [b"c", b"b", b"a"]
    reader = SingleStream(lambda: iter(unread.pop, None)).read(2, 3)
    assert [(next(reader), len(unread)) for _ in range(4)] == [
        (b"", 3),
        (b"", 2),
        (b"", 1),
        (b"c", 0),
    ]


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 20)), max_size=6), st.integers(1, 9))
def test_one_stream_gives_each_reader_its_own_bytes(asked, chunk_bytes):
    content = bytes(range(50))
    stream = SingleStream(lambda: (content[i : i + chunk_bytes] for i in range(0, 50, chunk_bytes)))
    with ThreadPoolExecutor(3) as pool:
        parts = pool.map(lambda part: b"".join(stream.read(part[0], sum(part))), asked)
        assert list(parts) == [content[start : start + size] for start, size in asked]


def test_ranges_in_order_take_one_stream():
    streams = iter([iter([b"abc", b"defg"])])
    stream = SingleStream(lambda: next(streams))
    assert [b"".join(stream.read(*part)) for part in ((0, 2), (2, 5), (6, 7))] == [
        b"ab",
        b"cde",
        b"g",
    ]


def test_a_redirect_is_followed_once_and_again_when_its_signature_expires(web):
    signature = "?sig=1"
    web.intercept = lambda request: None if request.path.endswith(signature) else (403, {}, b"")
    with web_server() as front:
        front.intercept = lambda request: (302, {"location": f"{web.url}/a.gguf{signature}"}, b"")
        source = open_source(f"{front.url}/a.gguf")
        (file,) = source.list_files()

        def read_in_two_ranges():
            return b"".join([*source.read(file, 0, 3), *source.read(file, 3, 7)])

        assert (read_in_two_ranges(), len(front.requests)) == (b"weights", 1)
        signature = "?sig=2"
        assert (read_in_two_ranges(), len(front.requests)) == (b"weights", 2)


def test_headers_go_to_their_own_host_only(web, monkeypatch, pulled):
    monkeypatch.setenv("127.0.0.1-headers", json.dumps({"X-Key": "hidden"}))
    with web_server() as front:
        front.intercept = lambda request: (302, {"location": f"{web.url}/a.gguf?sig=1"}, b"")
        assert pulled(f"{front.url}/b.gguf") == {"b.gguf": b"weights"}
    assert {request.headers["x-key"] for request in front.requests} == {"hidden"}
    assert {request.headers["x-key"] for request in web.requests} == {None}


@pytest.mark.parametrize(
    "headers", ["hidden", '["hidden"]', '{"a": "hidden\\r\\nb: c"}', '{"a": 1}']
)
def test_malformed_headers_are_refused_without_being_quoted(web, monkeypatch, headers):
    monkeypatch.setenv("127.0.0.1-headers", headers)
    with pytest.raises(BadInput, match="must be a JSON object") as refusal:
        open_source(f"{web.url}/a.gguf")
    assert "hidden" not in str(refusal.value)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((403, {}, b"<Code>AccessDenied</Code><Message>Request has expired</"), "has expired; it"),
        ((404, {}, b""), "answered 404: Not Found"),
        ((200, {"content-type": "text/html"}, b"Log in"), "is a web page"),
        ((302, {"location": "/a.gguf?sig=hidden"}, b""), "redirects wrongly"),
        ((206, {"content-range": "bytes 0-0/9"}, b"x"), "did not send the bytes 0-8"),
    ],
)
def test_a_wrong_answer_is_named_without_the_signature(web, pulled, answer, message):
    web.intercept = lambda request: answer
    with pytest.raises(HeadraceError, match=message) as refusal:
        pulled(f"{web.url}/a.gguf?sig=hidden")
    assert "hidden" not in str(refusal.value)


@pytest.mark.parametrize("validator", ["etag", "last-modified"])
def test_a_file_is_cached_until_it_changes(web, validator, cache_home):
    uri, web.headers = f"{web.url}/a.gguf?sig=hidden", {validator: "1"}
    source = open_source(uri)
    (file,) = source.list_files()
    assert cached(uri).folder == cached(uri).folder
    web.files["/a.gguf"], web.headers = b"changed", {validator: "2"}
    assert (cached(uri).folder / "a.gguf").read_bytes() == b"changed"
    with pytest.raises(SourceChanged):
        list(source.read(file, 0, 3))
    assert not [p for p in cache_home.rglob("*") if p.is_file() and b"hidden" in p.read_bytes()]


def test_a_file_whose_change_nothing_would_show_is_fetched_each_time(web):
    web.headers = {}
    cached(f"{web.url}/a.gguf")
    web.files["/a.gguf"] = b"changed"
    assert (cached(f"{web.url}/a.gguf").folder / "a.gguf").read_bytes() == b"changed"


@pytest.mark.parametrize("place", ["address", "x-checksum-sha256"])
def test_a_hash_from_the_address_or_the_server_is_checked(web, place):
    uri, sha256 = f"{web.url}/a.gguf", hashlib.sha256(b"correct").hexdigest()
    if place == "address":
        uri += f"#sha256={sha256}"
    else:
        web.headers[place] = sha256
    with pytest.raises(HeadraceError, match=r"a\.gguf .*sha256"):
        cached(uri)
    web.files["/a.gguf"] = b"correct"
    assert cached(uri).checks == {"a.gguf": "sha256"}


def tar_of(files, links=None):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
        for name, target in (links or {}).items():
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.SYMTYPE, target
            archive.addfile(member)
    return buffer.getvalue()


def zip_of(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "archive"),
    [
        ("m.tar", tar_of({f"./{path}": content for path, content in MODEL.items()})),
        ("m.tar.gz", gzip.compress(tar_of(MODEL), mtime=0)),
        ("m.zip", zip_of(MODEL)),
    ],
    ids=["tar", "gzip", "zip"],
)
def test_an_archive_is_unpacked_once_and_not_kept(web, name, archive, cache_home, pulled):
    web.files[f"/{name}"] = archive
    uri = f"{web.url}/{name}#sha256={hashlib.sha256(archive).hexdigest()}"
    assert cached(uri).checks == dict.fromkeys(MODEL, "the archive's sha256")
    web.requests.clear()
    assert (cached(uri).folder / "pytorch_model.bin").read_bytes() == b"weights"
    assert len(web.requests) == 1
    assert pulled(uri) == MODEL
    assert not list(cache_home.rglob(name))


def test_the_ranges_of_an_archive_outlive_a_failed_pull(web):
    web.files["/m.tar"] = tar_of(MODEL | {"pytorch_model.bin": BIG})

    def stop_after_a_range(done, total):
        if done >= RANGE_BYTES:
            raise HeadraceError("stopped")

    with pytest.raises(HeadraceError), model_weights(f"{web.url}/m.tar", stop_after_a_range):
        pass
    web.requests.clear()
    assert (cached(f"{web.url}/m.tar").folder / "pytorch_model.bin").read_bytes() == BIG
    assert f"bytes=0-{RANGE_BYTES - 1}" not in [
        request.headers["range"] for request in web.requests
    ]


def test_a_link_in_an_archive_becomes_a_file_or_nothing(web, pulled, tmp_path):
    (tmp_path / "outside").write_text("x")
    links = {"a": "blobs/1", "out": str(tmp_path / "outside"), "loop": "loop"}
    web.files["/m.tar"] = tar_of({"blobs/1": b"inside"}, links)
    assert pulled(f"{web.url}/m.tar") == {"a": b"inside", "blobs/1": b"inside"}


def with_wrong_crc(zipped):
    return zipped[:-8] + bytes(4) + zipped[-4:]


@pytest.mark.parametrize(
    ("name", "archive", "message"),
    [
        ("m.tar", tar_of({"../x": b"x"}), "no safe file name"),
        ("m.zip", zip_of({"/x": b"x"}), "no safe file name"),
        ("m.tar", tar_of({"a": b"x", "a/b": b"x"}), "a/b clashes"),
        ("m.tar", tar_of({"a": bytes(5000)})[:3000], "unexpected end"),
        ("m.tgz", with_wrong_crc(gzip.compress(tar_of(MODEL))), "CRC check failed"),
        ("m.zip", b"not an archive", "not a zip file"),
        ("m.zip", zip_of({}), "it is empty"),
    ],
    ids=range(7),
)
def test_a_bad_archive_is_refused_and_leaves_nothing(web, name, archive, message, cache_home):
    web.files[f"/{name}"] = archive
    with pytest.raises(BadInput, match=f"{name} cannot be unpacked: .*{message}"):
        cached(f"{web.url}/{name}")
    assert not [p for p in cache_home.rglob("*") if p.is_file() and p.parent.name != "locks"]
