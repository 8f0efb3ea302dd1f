"""A real Prometheus scrapes a running system, and runs every query that we ship."""

import json
import re
import subprocess
from contextlib import closing

import httpx
import pytest
import yaml

from tests.system.synthetic import synthetic_service
from tests.testbed import PROJECT, TESTBED
from tests.testbed.jobs import gpus
from tests.testbed.product import Running, headrace, up, write
from tests.testbed.streams import steady_streams
from tests.testbed.waiting import free_port

pytestmark = pytest.mark.heavy
MONITORING = PROJECT / "manifests" / "monitoring"
PROMETHEUS_BIN = TESTBED / "prometheus" / "bin"
RULES = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["spec"]
ALERTS = {rule["alert"]: rule["expr"] for rule in RULES["groups"][0]["rules"]}
PANELS = json.loads((MONITORING / "grafana.json").read_text())["panels"]


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    """Runs services that queue at the maximum, never start, fail, and wait for a GPU."""
    one_gpu = {"resources": gpus(1)}
    file = write(
        tmp_path_factory.mktemp("monitored") / "all.yaml",
        synthetic_service(model=one_gpu, containerConcurrency=1),
        synthetic_service("slow", timeout=1, model={"args": ['--profile={"start_s": 9999}']}),
        synthetic_service("broken", model={"args": ["--profile=absent"]}),
    )
    with up(file, "--gpus=1", env={"HEADRACE_LOG_FORMAT": "json"}) as running:
        running.replica = running.wait_for("demo", ready=1)["replicas"][0]
        write(file, *yaml.safe_load_all(file.read_text()), synthetic_service("late", model=one_gpu))
        running.wait_for("late", waiting_for_gpus=1)
        yield running


@pytest.fixture(scope="module")
def targets(system):
    """Gives the metrics addresses of the gateway, the autoscaler and a replica."""
    if not PROMETHEUS_BIN.exists():
        pytest.skip("needs Prometheus: tests/testbed/install.sh prometheus")
    (gateway,) = system.processes("headrace gateway")
    gateway_admin_port = re.search(r"--admin-port=(\d+)", " ".join(gateway.cmdline()))[1]
    urls = [f"http://127.0.0.1:{gateway_admin_port}", system.admin_url, system.replica["url"]]
    return [url.removeprefix("http://") for url in urls]


def test_every_panel_has_data_and_every_alert_can_fire(system, targets, tmp_path):
    # The labels that the PodMonitor gives a replica.
    replica = {"targets": targets[2:], "labels": {"namespace": "default", "service": "demo"}}
    job = {"job_name": "headrace", "static_configs": [{"targets": targets[:2]}, replica]}
    write(tmp_path / "rules.yaml", RULES)
    settings = {
        "global": {"scrape_interval": "1s"},
        "scrape_configs": [job],
        "rule_files": ["rules.yaml"],
    }
    port = free_port()
    command = [
        PROMETHEUS_BIN / "prometheus",
        f"--config.file={write(tmp_path / 'settings.yaml', settings)}",
    ]
    command += [f"--storage.tsdb.path={tmp_path}/data", f"--web.listen-address=127.0.0.1:{port}"]
    with closing(Running(command, port, {})) as prometheus:

        def service_specs_in(query):
            """Returns the `service` label of each series for which the query has a value."""
            answer = prometheus.http.get("/api/v1/query", params={"query": query})
            assert answer.status_code != 400, answer.text
            series = answer.raise_for_status().json()["data"]["result"]
            return {s["metric"].get("service") for s in series if s["value"][1] != "NaN"}

        def firing_for(alert):
            """Fails one request, to keep errors recent, and returns the alert's services."""
            system.http.post("/v1/completions", json={"model": "broken", "prompt": "a"})
            return service_specs_in(re.sub("> [69]00", "> 1", ALERTS[alert]))

        with steady_streams(system.openai, 4, "demo"):
            for target in (target for panel in PANELS for target in panel["targets"]):
                query = re.sub(r"\$(namespace|service)", ".+", target["expr"])
                query = query.replace("$__rate_interval", "1m")
                prometheus.wait_until(
                    lambda query=query: service_specs_in(query), f"data for {query}"
                )
            expected_services = {
                "HeadraceAtMaximumAndQueueing": "demo",
                "HeadraceReplicaStuckStarting": "slow",
                "HeadraceServiceHasProblem": "broken",
                "HeadraceWaitingForGPUs": "late",
                "HeadraceErrors": "broken",
            }
            assert {*expected_services, "HeadraceNoLeader"} == set(ALERTS)
            for alert, service in expected_services.items():
                prometheus.wait_until(
                    lambda a=alert, s=service: s in firing_for(a), f"{alert} to fire"
                )
                if service != "demo":
                    assert "demo" not in firing_for(alert)
        assert not firing_for("HeadraceNoLeader")
        (autoscaler,) = system.processes("headrace autoscaler")
        autoscaler.suspend()
        prometheus.wait_until(
            lambda: service_specs_in(ALERTS["HeadraceNoLeader"]), "HeadraceNoLeader to fire"
        )
        autoscaler.resume()


def test_metrics_follow_prometheus_conventions(system, targets):
    system.http.post("/v1/completions", json={"model": "demo", "prompt": "a", "stream": True})
    for target in targets:
        text = httpx.get(f"http://{target}/metrics").text
        lint = subprocess.run(
            [PROMETHEUS_BIN / "promtool", "check", "metrics"],
            input=text,
            text=True,
            capture_output=True,
            timeout=60,
        )
        assert lint.returncode == 0, lint.stderr


def test_a_request_has_one_id_in_its_answer_and_in_the_json_logs_of_each_hop(system):
    def lines_about(request_id, text):
        lines = [json.loads(line) for line in text.split("\n")[:-1] if line.startswith("{")]
        return [line for line in lines if line.get("request_id") == request_id]

    def replica_log():
        output = headrace("logs", "demo", "--url", system.admin_url).stdout
        return output.replace(f"[{system.replica['id']}] ", "")

    body = {"model": "demo", "prompt": "swordfish"}
    for sent_id, is_kept in [("mine-1", True), ('"odd" id', False)]:
        response = system.http.post("/v1/completions", json=body, headers={"x-request-id": sent_id})
        request_id = response.headers["x-request-id"]
        assert (request_id == sent_id) == is_kept
        (line,) = system.wait_until(
            lambda id=request_id: lines_about(id, system.output), "the gateway's log line"
        )
        assert (line["service"], line["status"]) == ("default/demo", 200)
        assert line["replica"] == system.replica["id"]
        assert lines_about(request_id, replica_log())[0]["status"] == 200
    assert "swordfish" not in system.output + replica_log()


def test_logs_shows_why_a_replica_failed_and_names_a_missing_service(system):
    def previous_log():
        return headrace("logs", "default/broken", "--previous", "--url", system.admin_url).stdout

    assert "absent: cannot be read" in system.wait_until(previous_log, "a failed replica's log")
    missing = headrace("logs", "typo", "--url", system.admin_url)
    assert missing.returncode == 2
    assert "no service typo" in missing.stderr
