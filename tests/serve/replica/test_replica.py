import pytest

from serve.engines.engine import Activity
from serve.protocol import DIGEST_VARIABLE, token_digest
from serve.replica.watchdog import Watchdog
from tests.testbed.product import QUICK, metric, replica
from tests.testbed.proxy import proxy_to
from tests.testbed.streams import assert_finished, open_stream

pytestmark = pytest.mark.heavy
ASK = {"prompt": "hello", "max_tokens": 5}


def synthetic(*options, flags=QUICK, **settings):
    return replica("s3://never/fetched", "--engine=synthetic", *options, "--", flags, **settings)


def test_the_synthetic_engine_says_what_it_is_and_repeats_itself():
    with synthetic() as server:
        first, again, other = (
            server.http.post("/v1/completions", json=ASK | {"prompt": prompt}).json()
            for prompt in ("a b", "a b", "a c")
        )
        assert first["system_fingerprint"] == "headrace-synthetic"
        assert first["choices"] == again["choices"] != other["choices"]
        assert first["usage"] == {"prompt_tokens": 2, "completion_tokens": 5, "total_tokens": 7}
        for path in ("/health", "/ready", "/v2/health/live", "/v2/health/ready"):
            assert server.http.get(path).status_code == 200
        assert server.http.get("/v2/models/demo/ready").json()["ready"] is True
        assert server.http.get("/v1/models/other").status_code == 404


def test_sigterm_finishes_streams_and_turns_new_requests_away():
    with synthetic() as server:
        with open_stream(server.http) as _endless, open_stream(server.http, max_tokens=100) as rest:
            server.process.terminate()
            server.wait_until(lambda: server.http.get("/status").json()["phase"] == "draining")
            assert server.http.get("/ready").status_code == 503
            assert server.http.get("/health").status_code == 200
            assert server.http.post("/v1/completions", json=ASK).status_code == 503
            assert_finished(rest)
        assert server.process.wait() == 0


def test_a_drain_that_times_out_ends_streams_with_an_error():
    with synthetic("--drain-timeout=0.2") as server, open_stream(server.http) as rest:
        server.process.terminate()
        assert "stopped" in list(rest)[-1]["error"]["message"]
        assert server.process.wait() == 0


def test_the_limit_is_the_replica_s_own_and_so_is_the_token():
    with synthetic("--max-concurrency=1", env={DIGEST_VARIABLE: token_digest("t")}) as server:
        assert server.http.post("/v1/completions", json=ASK).status_code == 401
        server.http.headers["x-headrace-token"] = "t"
        with open_stream(server.http):
            assert server.http.post("/v1/completions", json=ASK).status_code == 429
        server.wait_until(lambda: metric(server.url, "headrace_replica_running") == 0)
        assert server.http.post("/v1/completions", json=ASK).status_code == 200


def test_an_engine_that_makes_no_progress_fails_the_replica():
    with synthetic("--hang-timeout=1", flags='--profile={"step_s": 1000}') as server:
        response = server.http.post("/v1/completions", json=ASK)
        assert response.status_code == 503
        assert "no progress" in response.json()["error"]["message"]
        assert server.process.wait() == 1


def test_idleness_and_slow_progress_are_no_hang():
    watchdog = Watchdog(60)
    for now_s, activity in enumerate([Activity(False, 0)] * 100 + [Activity(True, 1)] * 9):
        watchdog.observe(activity, now_s)
        assert not watchdog.stalled
    watchdog.observe(Activity(True, 1), 120)
    assert (watchdog.stalled, watchdog.hung) == (True, False)
    watchdog.observe(Activity(True, 2), 500)
    assert not watchdog.stalled


def test_it_listens_and_reports_bytes_while_it_pulls_and_can_stop_there(bucket, cache_home):
    bucket.put({"m/config.json": b"{}", "m/model.safetensors": bytes(8 << 20)})
    with proxy_to(bucket.server.port) as proxy:
        proxy.faults, proxy.fault_after_bytes = ["stall"], 3 << 20
        env = {"AWS_ENDPOINT_URL": f"http://{proxy.address}"}
        with replica(bucket.uri("m"), "--engine=transformers", env=env, wait=False) as server:
            server.wait_until(lambda: server.http.get("/status").json()["pulled_bytes"] > 1 << 20)
            status = server.http.get("/status").json()
            assert (status["phase"], status["total_bytes"]) == ("pulling", (8 << 20) + 2)
            assert server.http.get("/ready").status_code == 503
            server.process.terminate()
            assert server.process.wait() == 0
    assert not list(cache_home.glob("**/models/*"))
