import pytest

from tests.testbed.proxy import proxy_to


@pytest.fixture
def proxy(bucket, monkeypatch):
    """Routes S3 traffic through a proxy that counts bytes and can break connections."""
    with proxy_to(bucket.server.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{proxy.address}")
        yield proxy
