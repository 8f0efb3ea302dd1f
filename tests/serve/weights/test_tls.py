"""Tests the connections on which ranges are read from S3 over TLS."""

import ssl

import pytest
import trustme

from headrace_core.errors import HeadraceError
from serve.weights import ranges
from serve.weights.fetch import open_source, pull
from serve.weights.source import StoreUnreachable
from tests.serve.weights.test_s3 import BIG, contents, ignore_progress
from tests.testbed.proxy import proxy_to
from tests.testbed.waiting import free_port


def server_context(authority, name="127.0.0.1"):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert(name).configure_cert(context)
    return context


@pytest.fixture
def tls(bucket, tmp_path, monkeypatch):
    """Puts a file in the bucket, and routes S3 traffic through a trusted proxy that adds TLS."""
    bucket.put({"m/big": BIG})
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("AWS_CA_BUNDLE", str(tmp_path / "ca.pem"))
    with proxy_to(bucket.server.port, server_context(authority)) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://{proxy.address}")
        proxy.authority = authority
        yield proxy


@pytest.mark.parametrize("fault", ["stall", "close"])
def test_ranges_arrive_whole_though_a_body_breaks(bucket, tls, tmp_path, monkeypatch, fault):
    monkeypatch.setattr(ranges, "RANGE_BYTES", 1_000_003)
    monkeypatch.setenv("S3_READ_TIMEOUT", "1")
    monkeypatch.setenv("HEADRACE_PULL_PATIENCE", "60")
    tls.faults, tls.fault_after_bytes = [fault], 700_000
    assert contents(pull(bucket.uri("m"), tmp_path / "out", ignore_progress).folder) == {"big": BIG}
    assert not tls.faults


@pytest.mark.parametrize("flaw", ["another CA", "another name"])
def test_a_range_s_server_is_checked_as_the_listing_s_is(bucket, tls, tmp_path, flaw):
    authority = trustme.CA() if flaw == "another CA" else tls.authority
    wrong = server_context(authority, "127.0.0.1" if flaw == "another CA" else "other.example")

    def swap_after_the_listing(done, total):
        tls.tls = wrong

    with pytest.raises(HeadraceError, match=r"cannot read .*big: TLS with .* failed"):
        pull(bucket.uri("m"), tmp_path / "out", swap_after_the_listing)


def test_a_handshake_that_is_cut_off_is_an_outage(bucket, tls, tmp_path, monkeypatch):
    waits = []
    with proxy_to(tls.server_address[1]) as front:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"https://{front.address}")

        def go_down(done, total):
            if not waits:
                front.faults, front.fault_after_bytes = ["close"], 0

        weights = pull(bucket.uri("m"), tmp_path / "out", go_down, on_wait=waits.append)
    assert contents(weights.folder) == {"big": BIG} and waits


def test_a_range_goes_through_the_environment_s_proxy(bucket, tls, monkeypatch):
    """The proxy is a closed port on loopback, so a pull that succeeded would have bypassed it."""
    source = open_source(bucket.uri("m"))
    (file,) = source.list_files()
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{free_port()}")
    proxied = open_source(bucket.uri("m"))
    proxied._objects = source._objects
    with pytest.raises(StoreUnreachable, match="proxy"):
        next(proxied.read(file, 0, 1))
