"""Tests a replica's probes, admission, drain and watchdog."""

import pytest

from serve.engines.engine import EngineStats
from serve.protocol import (
    DELIVERED_FIELD,
    DIGEST_VARIABLE,
    ISOLATE_HEADER,
    ON_STOP_HEADER,
    RESUMABLE_HEADER,
    TOKEN_HEADER,
    token_digest,
)
from serve.replica.watchdog import Watchdog
from tests.testbed.product import QUICK, events, metric, replica
from tests.testbed.proxy import proxy_to
from tests.testbed.streams import assert_finished, open_stream

pytestmark = pytest.mark.heavy
REQUEST = {"prompt": "hello", "max_tokens": 5}


def synthetic(*options, flags=QUICK, **settings):
    return replica("s3://never/fetched", "--engine=synthetic", *options, "--", flags, **settings)


def test_the_synthetic_engine_names_itself_and_is_deterministic():
    with synthetic() as server:
        first, again, other = (
            server.http.post("/v1/completions", json=REQUEST | {"prompt": prompt}).json()
            for prompt in ("a b", "a b", "a c")
        )
        assert first["system_fingerprint"] == "headrace-synthetic"
        assert first["choices"] == again["choices"]
        assert first["choices"] != other["choices"]
        counts = {"prompt_tokens": 2, "completion_tokens": 5, "total_tokens": 7}
        assert first["usage"] == counts | {"prompt_tokens_details": {"cached_tokens": 0}}
        for path in ("/health", "/ready", "/v2/health/live", "/v2/health/ready"):
            assert server.http.get(path).status_code == 200
        assert server.http.get("/v2/models/demo/ready").json()["ready"] is True
        assert server.http.get("/v1/models/other").status_code == 404


def test_sigterm_finishes_streams_and_refuses_new_requests():
    with synthetic() as server:
        with (
            open_stream(server.http) as _endless,
            open_stream(server.http, max_tokens=100) as stream,
        ):
            server.process.terminate()
            server.wait_until(
                lambda: server.http.get("/status").json()["phase"] == "draining", "the drain"
            )
            assert server.http.get("/ready").status_code == 503
            assert server.http.get("/health").status_code == 200
            assert server.http.post("/v1/completions", json=REQUEST).status_code == 503
            assert_finished(stream)
        assert server.process.wait(timeout=300) == 0


def test_only_an_order_with_its_token_keeps_a_replica_serving_after_sigterm():
    with synthetic(env={DIGEST_VARIABLE: token_digest("t")}) as server:

        def order(word, token="t"):
            headers = {ON_STOP_HEADER: word, TOKEN_HEADER: token}
            return server.http.get("/status", headers=headers).json()["phase"]

        order("serve")
        server.process.terminate()
        order("drain", token="wrong")
        order("anything")
        server.http.headers[TOKEN_HEADER] = "t"
        with open_stream(server.http, max_tokens=100) as stream:
            assert order("serve") == "ready"
            assert_finished(stream)
        order("drain")
        assert server.process.wait(timeout=300) == 0


def test_a_draining_replica_resumes_another_s_stream():
    delivered = {"text": " water", "token_ids": [0], "prompt_token_ids": []}
    resumed = REQUEST | {"stream": True, DELIVERED_FIELD: delivered}
    with synthetic() as server, open_stream(server.http):
        server.process.terminate()
        server.wait_until(lambda: server.http.get("/ready").status_code == 503, "the drain")
        response = server.http.post(
            "/v1/completions", json=resumed, headers={RESUMABLE_HEADER: "continue"}
        )
        assert (response.status_code, list(events(response))[-1]) == (200, "[DONE]")


def test_a_replica_tries_one_suspect_at_a_time_beside_other_requests():
    suspect = {ISOLATE_HEADER: "600000"}
    with synthetic() as server:

        def status_of(headers):
            return server.http.post("/v1/completions", json=REQUEST, headers=headers).status_code

        endless = REQUEST | {"stream": True, "max_tokens": 2000}
        with server.http.stream("POST", "/v1/completions", json=endless, headers=suspect):
            assert (status_of(suspect), status_of({})) == (429, 200)
        server.wait_until(lambda: status_of(suspect) == 200, "the isolation to end")


def test_a_prompt_of_very_many_wrong_values_gets_one_short_error():
    with synthetic() as server:
        for count in (200_000, 2_000_000):
            response = server.http.post("/v1/completions", json={"prompt": [0.5] * count})
            assert (response.status_code, response.json()["error"]["param"]) == (400, "prompt")
            assert len(response.content) < 300


def test_a_drain_that_times_out_ends_streams_with_an_error():
    with synthetic("--drain-timeout=0.2") as server, open_stream(server.http) as stream:
        server.process.terminate()
        assert "stopped" in list(stream)[-1]["error"]["message"]
        assert server.process.wait(timeout=300) == 0


def test_the_replica_enforces_its_token_and_its_concurrency_limit():
    with synthetic("--max-concurrency=1", env={DIGEST_VARIABLE: token_digest("t")}) as server:
        assert server.http.post("/v1/completions", json=REQUEST).status_code == 401
        server.http.headers["x-headrace-token"] = "t"
        with open_stream(server.http):
            assert server.http.post("/v1/completions", json=REQUEST).status_code == 429
        server.wait_until(
            lambda: metric(server.url, "headrace_replica_running") == 0, "the request to end"
        )
        assert server.http.post("/v1/completions", json=REQUEST).status_code == 200


def test_an_engine_that_makes_no_progress_fails_the_replica():
    with synthetic("--hang-timeout=1", flags='--profile={"step_s": 1000}') as server:
        response = server.http.post("/v1/completions", json=REQUEST)
        assert response.status_code == 503
        assert "no progress" in response.json()["error"]["message"]
        assert server.process.wait(timeout=300) == 1


def test_idleness_and_slow_progress_are_no_hang():
    watchdog = Watchdog(60)
    idle, busy = EngineStats(busy=False, progress=0), EngineStats(busy=True, progress=1)
    for now_s, stats in enumerate([idle] * 100 + [busy] * 9):
        watchdog.observe(stats, now_s)
        assert not watchdog.stalled
    watchdog.observe(busy, 120)
    assert (watchdog.stalled, watchdog.hung) == (True, False)
    watchdog.observe(EngineStats(busy=True, progress=2), 500)
    assert not watchdog.stalled


def test_a_pulling_replica_reports_its_progress_and_stops_on_sigterm(bucket, cache_home):
    bucket.put({"m/config.json": b"{}", "m/model.safetensors": bytes(8 << 20)})
    with proxy_to(bucket.server.port) as proxy:
        proxy.faults, proxy.fault_after_bytes = ["stall"], 3 << 20
        env = {"AWS_ENDPOINT_URL": f"http://{proxy.address}"}
        with replica(bucket.uri("m"), "--engine=transformers", env=env, wait=False) as server:
            server.wait_until(
                lambda: server.http.get("/status").json()["pulled_bytes"] > 1 << 20, "progress"
            )
            status = server.http.get("/status").json()
            assert (status["phase"], status["total_bytes"]) == ("pulling", (8 << 20) + 2)
            assert server.http.get("/ready").status_code == 503
            server.process.terminate()
            assert server.process.wait(timeout=300) == 0
    assert not list(cache_home.glob("**/models/*"))
