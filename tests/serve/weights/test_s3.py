"""Tests pulls from and pushes to a real S3 server."""

import io
import os
import random
import ssl
import tracemalloc

import pytest
import trustme
from botocore.awsrequest import AWSResponse
from urllib3 import HTTPResponse

from headrace_core.errors import BadInput, HeadraceError
from manifests.parse.uri import parse_uri
from serve.weights import disk, ranges
from serve.weights.fetch import model_weights, pull
from serve.weights.push import push
from serve.weights.s3_client import S3Bucket, endpoint_url
from serve.weights.source import SourceChanged, StoreUnreachable
from tests.serve.weights.stub_s3 import s3_error
from tests.testbed import s3
from tests.testbed.proxy import proxy_to

BIG = random.Random(0).randbytes(3_000_000)


def ignore_progress(done, total):
    pass


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture
def pulled(tmp_path):
    """Returns a function that pulls a URI and returns the files' contents by path."""

    def pulled(uri):
        pull(uri, tmp_path / "out", ignore_progress)
        return contents(tmp_path / "out")

    return pulled


@pytest.mark.parametrize("prefix", ["m", "m/"])
def test_a_prefix_is_a_folder(bucket, pulled, prefix):
    bucket.put({"m/config.json": b"mine", "m-hf/config.json": b"other", "m-hf/x": b"other"})
    assert pulled(bucket.uri(prefix)) == {"config.json": b"mine"}


def test_folder_markers_are_skipped_and_empty_files_kept(bucket, pulled):
    bucket.put({"m/": b"", "m/sub/": b"", "m/__init__.py": b"", "m/sub/a": b"a"})
    assert pulled(bucket.uri("m")) == {"__init__.py": b"", "sub/a": b"a"}


def test_one_object_can_be_pulled(bucket, pulled):
    bucket.put({"m/a.txt": b"a", "m/a.txt.bak": b"b"})
    assert pulled(bucket.uri("m/a.txt")) == {"a.txt": b"a"}


def test_a_wrong_prefix_names_bucket_and_prefix(bucket, pulled):
    bucket.put({"typography/config.json": b"{}"})
    with pytest.raises(BadInput, match=f"'typo/' in bucket {bucket.name}"):
        pulled(bucket.uri("typo"))


def test_a_missing_bucket_is_named(bucket, pulled):
    with pytest.raises(BadInput, match="bucket absent does not exist"):
        pulled("s3://absent/m")


@pytest.mark.heavy
def test_a_listing_is_followed_past_its_first_page(bucket, pulled):
    objects = {f"a{index:04}": b"x" for index in range(1000)} | {"z.safetensors": b"weights"}
    bucket.put({f"m/{key}": body for key, body in objects.items()})
    assert pulled(bucket.uri("m")) == objects


def test_only_redundant_weights_are_skipped(bucket, pulled):
    other_files = dict.fromkeys(
        ["chat_template.jinja", "modeling_x.py", "tokenizer.model", "v.bin"], b"x"
    )
    both = other_files | {
        "model.safetensors": b"s",
        "pytorch_model.bin": b"p",
        "onnx/model.onnx": b"o",
    }
    bucket.put({f"both/{key}": body for key, body in both.items()})
    bucket.put({"old/pytorch_model.bin": b"p", "old/adapter_model.safetensors": b"a"})
    bucket.put({"old/value_head.safetensors": b"v"})
    assert pulled(bucket.uri("both")) == other_files | {"model.safetensors": b"s"}
    assert pulled(bucket.uri("old"))["pytorch_model.bin"] == b"p"


def test_dirty_pages_stay_within_a_small_memory_limit(bucket, tmp_path, monkeypatch):
    memory_bytes, body = 16 << 20, BIG * 10
    written, synced, dirty_bytes = [0], [0], []
    monkeypatch.setattr(disk, "free_memory_bytes", lambda: memory_bytes)
    monkeypatch.setattr(disk, "sync_to_disk", lambda paths: synced.append(written[-1]))

    def progress(done, total):
        written.append(done)
        dirty_bytes.append(done - synced[-1])

    bucket.put({"m/big": body})
    pull(bucket.uri("m"), tmp_path / "out", progress)
    assert max(dirty_bytes) < memory_bytes / 2 < written[-1]


def test_ranges_are_assembled_in_constant_memory(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(ranges, "RANGE_BYTES", 5_000_001)
    # Memory grows with these, not with the file.
    monkeypatch.setattr("serve.weights.connections.MAX_CONNECTIONS", 8)
    body = BIG * 40
    bucket.put({"m/big": body, "warm/a": b"a"})
    pull(bucket.uri("warm"), tmp_path / "warm", ignore_progress)
    reports = []

    def progress(done, total):
        reports.append((done, total))
        if not done:
            tracemalloc.start()

    try:
        pull(bucket.uri("m"), tmp_path / "out", progress)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert (tmp_path / "out" / "big").read_bytes() == body
    assert reports == sorted(reports) and reports[-1] == (len(body), len(body))
    assert peak_bytes < len(body) / 3


def test_a_connection_is_reused_for_the_next_range(strict_bucket, proxy, pulled, monkeypatch):
    """Needs MinIO, since moto closes every connection."""
    connections = []

    def count_connection():
        connections.append(1)
        return lambda size: None

    proxy.pace = count_connection
    monkeypatch.setattr(ranges, "RANGE_BYTES", 3_000_001)
    monkeypatch.setattr("serve.weights.connections.MAX_CONNECTIONS", 1)
    strict_bucket.put({"m/big": BIG * 3})
    assert pulled(strict_bucket.uri("m")) == {"big": BIG * 3}
    assert len(connections) == 1


@pytest.mark.parametrize("fault", ["stall", "close"])
def test_a_body_that_stalls_or_ends_early_is_resumed(
    bucket, proxy, pulled, tmp_path, monkeypatch, fault
):
    monkeypatch.setenv("S3_READ_TIMEOUT", "1")
    bucket.put({"m/big": BIG})
    visible = []
    proxy.faults, proxy.fault_after_bytes = [fault], 2_500_000
    proxy.on_fault = lambda: visible.append(contents(tmp_path / "out"))
    assert pulled(bucket.uri("m")) == {"big": BIG}
    assert visible == [{}]
    assert proxy.bytes_down < 1.6 * len(BIG)


def test_retries_are_bounded_and_an_empty_try_leaves_nothing(bucket, proxy, tmp_path, monkeypatch):
    monkeypatch.setenv("HEADRACE_PULL_PATIENCE", "300ms")
    bucket.put({"m/big": BIG})

    def cut_off(done, total):
        proxy.faults, proxy.fault_after_bytes = ["close"] * 1000, 0

    with pytest.raises(StoreUnreachable, match=r"gave up after .* HEADRACE_PULL_PATIENCE"):
        pull(bucket.uri("m"), tmp_path / "out", cut_off)
    assert list(tmp_path.iterdir()) == []


def test_an_object_that_changes_after_the_listing_is_not_mixed_in(bucket, tmp_path):
    bucket.put({"m/config.json": b"{}", "m/model.safetensors": b"old"})

    def overwrite_first(done, total):
        if not done:
            bucket.put({"m/model.safetensors": b"new"})

    with pytest.raises(SourceChanged, match=r"model\.safetensors: it changed"):
        pull(bucket.uri("m"), tmp_path / "out", overwrite_first)
    bucket.put({"m/model.safetensors": b"old"})
    with model_weights(bucket.uri("m"), overwrite_first) as weights:  # a replica lists again
        assert (weights.folder / "model.safetensors").read_bytes() == b"new"


@pytest.mark.heavy
def test_a_key_with_dots_writes_nothing(tmp_path, monkeypatch):
    work = tmp_path / "work"
    work.mkdir()
    with s3.running(tmp_path, minio=False) as server:  # MinIO refuses to store such a key
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        bucket = server.new_bucket()
        bucket.put({"m/config.json": b"{}", "m/../escaped": b"x"})
        with pytest.raises(BadInput, match=r"'\.\./escaped', which is no safe file name"):
            pull(bucket.uri("m"), work / "out", ignore_progress)
    assert list(work.iterdir()) == []


def test_the_scheme_of_an_endpoint_wins_over_s3_use_https():
    assert endpoint_url({"S3_ENDPOINT": "https://host", "S3_USE_HTTPS": "0"}) == "https://host"
    assert endpoint_url({"S3_ENDPOINT": "host:9000", "S3_USE_HTTPS": "0"}) == "http://host:9000"
    assert endpoint_url({"S3_ENDPOINT": "host"}) == "https://host"


@pytest.mark.parametrize("trust", ["bundle", "unverified", "none"])
def test_a_self_signed_endpoint(bucket, pulled, tmp_path, monkeypatch, trust):
    bucket.put({"m/a": b"a"})
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with proxy_to(bucket.server.port, context) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://{proxy.address}")
        monkeypatch.setenv("S3_USE_HTTPS", "0")
        if trust == "none":
            with pytest.raises(HeadraceError, match="set AWS_CA_BUNDLE"):
                pulled(bucket.uri("m"))
            return
        if trust == "bundle":
            monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
        else:
            monkeypatch.setenv("S3_VERIFY_SSL", "0")
        assert pulled(bucket.uri("m")) == {"a": b"a"}


def test_list_on_the_prefix_and_get_are_enough_even_anonymously(strict_bucket, pulled, monkeypatch):
    strict_bucket.put({"open/a": b"a", "closed/a": b"a"})
    strict_bucket.allow_anonymous("open")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert pulled(strict_bucket.uri("open")) == {"a": b"a"}
    with pytest.raises(HeadraceError, match="access denied without credentials"):
        pulled(strict_bucket.uri("closed"))


def test_refused_credentials_are_named_but_not_shown(strict_bucket, pulled, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    with pytest.raises(HeadraceError, match="refused the credentials") as refusal:
        pulled(strict_bucket.uri("m"))
    assert "not-the-secret" not in str(refusal.value)


def test_a_refusal_keeps_the_store_s_reason_and_is_not_tried_again(stub, pulled):
    reason = "User is not authorized to perform: kms:Decrypt"
    stub.objects, stub.fault = (
        {"a": b"a"},
        lambda name: name and s3_error(403, "AccessDenied", reason),
    )
    with pytest.raises(HeadraceError, match=f"AccessDenied in GetObject: {reason}"):
        pulled(stub.URI)
    assert stub.reads == ["a"]


@pytest.mark.heavy
def test_a_role_that_cannot_be_assumed_is_not_blamed_on_the_bucket(
    stub, pulled, tmp_path, monkeypatch
):
    """The stub is the endpoint of every AWS service, so of STS too."""
    reason = "Not authorized to perform sts:AssumeRoleWithWebIdentity"
    body = f"<ErrorResponse><Error><Code>AccessDenied</Code><Message>{reason}</Message></Error>"
    stub.fault = lambda name: (403, {}, f"{body}</ErrorResponse>".encode())
    (tmp_path / "token").write_text("a made-up token")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", os.environ["AWS_ENDPOINT_URL"])
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::000000000000:role/made-up")
    with pytest.raises(HeadraceError, match=f"in AssumeRoleWithWebIdentity: {reason}"):
        pulled(stub.URI)


@pytest.mark.parametrize("variable", ["S3_ENDPOINT", "AWS_ENDPOINT_URL"])
def test_aws_s_own_endpoint_leads_to_a_bucket_in_another_region(stub, monkeypatch, variable):
    """Every request is answered inside the client, so that none is sent."""
    for name in ("AWS_ENDPOINT_URL", "AWS_REGION", "AWS_DEFAULT_REGION"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, "https://s3.amazonaws.com")
    bucket, hosts = S3Bucket(parse_uri(stub.URI)), []

    def answer(request, **event):
        hosts.append(request.url.split("/")[2])
        status, headers, body = 200, {}, b"<ListBucketResult/>"
        if "eu-west-1" not in hosts[-1]:
            region = {"x-amz-bucket-region": "eu-west-1"}
            status, headers, body = s3_error(301, "PermanentRedirect", "", region)
        raw = HTTPResponse(io.BytesIO(body), preload_content=False)
        return AWSResponse(request.url, status, headers, raw)

    bucket.client.meta.events.register("before-send", answer)
    bucket.client.list_objects_v2(Bucket="stub")
    assert hosts == ["s3.amazonaws.com", "s3.eu-west-1.amazonaws.com"]
    assert bucket.endpoint == "https://s3.amazonaws.com"  # which names the source in the cache


def test_what_is_pushed_comes_back(bucket, pulled, tmp_path):
    files = {"config.json": b"{}", "model.safetensors": BIG * 4, "sub/é x": b"", ".git/HEAD": b"x"}
    for name, body in files.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_bytes(body)
    push(str(tmp_path / "in"), bucket.uri("m/"), ignore_progress, ignore_progress)
    del files[".git/HEAD"]
    assert pulled(bucket.uri("m")) == files
    with pytest.raises(BadInput, match="bucket absent does not exist"):
        push(str(tmp_path / "in"), "s3://absent/m", ignore_progress, ignore_progress)
