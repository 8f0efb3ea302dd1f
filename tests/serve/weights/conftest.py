import pytest

from headrace_core.backoff import Backoff
from serve.weights import retry
from tests.testbed.proxy import proxy_to


@pytest.fixture(autouse=True)
def _little_patience(monkeypatch):
    """Makes a store that never answers fail at once, and shortens the pauses between tries."""
    monkeypatch.setattr(retry, "FIRST_CONTACT_PATIENCE_S", 0)
    monkeypatch.setattr(retry, "DEFAULT_PATIENCE_S", 30)
    monkeypatch.setattr(retry, "BACKOFF", Backoff(first_s=0.01, max_s=0.1))


@pytest.fixture
def proxy(bucket, monkeypatch):
    """Routes S3 traffic through a proxy that counts bytes and can break connections."""
    with proxy_to(bucket.server.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{proxy.address}")
        yield proxy
