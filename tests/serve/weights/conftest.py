import pytest

from headrace_core.backoff import Backoff
from serve.weights import listing, retry
from tests.serve.weights.stub_s3 import StubS3, serving
from tests.testbed.proxy import proxy_to


@pytest.fixture(autouse=True)
def _little_patience(monkeypatch):
    """Makes a store that never answers fail at once, and shortens the pauses between tries."""
    monkeypatch.setattr(retry, "FIRST_CONTACT_PATIENCE_S", 0)
    monkeypatch.setattr(retry, "DEFAULT_PATIENCE_S", 30)
    monkeypatch.setattr(listing, "CACHED_START_WAIT_S", 120)  # a busy machine is no outage
    monkeypatch.setattr(retry, "BACKOFF", Backoff(first_s=0.01, max_s=0.1))


@pytest.fixture
def stub(monkeypatch):
    stub = StubS3()
    with serving(stub) as host:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{host}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "stub")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "stub")
        yield stub


@pytest.fixture
def proxy(bucket, monkeypatch):
    """Routes S3 traffic through a proxy that counts bytes and can break connections."""
    with proxy_to(bucket.server.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{proxy.address}")
        yield proxy
