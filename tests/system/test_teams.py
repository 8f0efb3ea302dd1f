"""Teams' limits, their bill and their traces under `headrace up`."""

import csv
import json
import signal
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import openai
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.system.synthetic import complete, kill_autoscaler, synthetic_service
from tests.testbed.product import headrace, up, write
from tests.testbed.teams import SECRET, USES_SECRET, Teams, bill_in

pytestmark = pytest.mark.heavy


def usage(system, *options):
    return headrace("usage", "--url", system.admin_url, *options).stdout


def test_three_teams_get_a_right_bill_across_restarts(tmp_path):
    service = synthetic_service(model={"resources": {"limits": {"nvidia.com/gpu": 1}}})
    service["metadata"]["annotations"] |= USES_SECRET
    file = write(tmp_path / "demo.yaml", service, SECRET)
    with up(file, "--gpus=1") as system:
        assert "teams, line 3: rpm must be" in system.wait_for(ready=1, keys=3)["problem"]
        teams = Teams(system.url, "demo")
        teams.search()
        with pytest.raises(openai.RateLimitError, match="3 requests a minute"):
            teams.search()
        kill_autoscaler(system)
        teams.support()
        system.processes(" gateway ")[0].terminate()
        system.wait_until(lambda: "beside that one" in system.output, "the next gateway")
        teams.lab()
        system.process.send_signal(signal.SIGINT)
        assert system.process.wait(120) == 0
    with up(file, "--gpus=1") as system:
        teams.url = system.url
        teams.lab()
        system.wait_until(lambda: bill_in(json.loads(usage(system, "--json"))) == teams.bill)
        with pytest.raises(openai.RateLimitError, match="200 tokens a day"):
            teams.support()
        assert bill_in(json.loads(usage(system, "--json"))) == teams.bill
        rows = list(csv.DictReader(usage(system, "--csv", "--by-day", "--since=7d").splitlines()))
        assert {row["key"] for row in rows} == {"'=SUM(A1)", "lab", "search"}
        assert usage(system).split()[:4] == ["KEY", "NAMESPACE", "SERVICE", "REQUESTS"]
        (gpu_time,) = json.loads(usage(system, "--gpus", "--json"))
        assert gpu_time["service"] == "demo" and 0 < gpu_time["gpu_hours"] < 0.25


@pytest.fixture
def otlp_receiver():
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", bodies
        server.shutdown()


def test_a_request_is_traced_under_its_caller_s_span_without_its_prompt_or_key(
    tmp_path, otlp_receiver
):
    def spans():
        requests = map(ExportTraceServiceRequest.FromString, bodies)
        scopes = (s for r in requests for each in r.resource_spans for s in each.scope_spans)
        return {span.name: span for scope in scopes for span in scope.spans}

    endpoint, bodies = otlp_receiver
    service = synthetic_service(minReplicas=0, model={"args": ["--api-key=sk-hush"]})
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": endpoint, "OTEL_BSP_SCHEDULE_DELAY": "100"}
    trace_id, caller_span_id = "1" * 32, "2" * 16
    with up(write(tmp_path / "demo.yaml", service), env=env) as system:
        system.http.headers["traceparent"] = f"00-{trace_id}-{caller_span_id}-01"
        system.http.headers["x-api-key"] = "sk-hush"
        assert complete(system, prompt="a hush word").is_success
        request = system.wait_until(lambda: spans().get("text_completion demo"), "its span")
    assert {span.trace_id.hex() for span in spans().values()} == {trace_id}
    assert {name: span.parent_span_id for name, span in spans().items()} == {
        "text_completion demo": bytes.fromhex(caller_span_id),
        "queue": request.span_id,
        "cold start": spans()["queue"].span_id,
        "attempt": request.span_id,
    }
    attributes = {each.key: each.value for each in request.attributes}
    assert attributes["gen_ai.usage.output_tokens"].int_value == 3
    assert b"hush" not in b"".join(bodies)
