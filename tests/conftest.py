import os
from contextlib import AsyncExitStack

import pytest
from hypothesis import HealthCheck, settings

from tests.testbed import TESTBED, isolate, models, s3
from tests.testbed.rig import Rig

isolate()
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=100,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"rig", "s3_server"} & set(item.fixturenames):  # each is quick, but there are many
            item.add_marker(pytest.mark.heavy)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("HEADRACE_TEST_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"a skip is a failure here: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def _session_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def cache_home(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    with s3.running(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """A new, empty bucket, with the environment set to reach it."""
    for name, value in s3_server.env.items():
        monkeypatch.setenv(name, value)
    return s3_server.new_bucket()


@pytest.fixture
def strict_bucket(s3_server, bucket):
    """A bucket on a server that checks signatures and policies."""
    if not s3_server.strict:
        pytest.skip("needs MinIO: tests/testbed/install.sh minio")
    return bucket


@pytest.fixture
async def rig():
    async with AsyncExitStack() as stack:
        rig = Rig(stack)
        await rig.start()
        yield rig


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return models.save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def real_model():
    return models.download_real(TESTBED / "models")
