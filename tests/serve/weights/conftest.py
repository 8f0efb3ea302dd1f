import pytest

from tests.testbed.proxy import proxy_to


@pytest.fixture
def proxy(bucket, monkeypatch):
    with proxy_to(bucket.server.port) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{proxy.address}")
        yield proxy
