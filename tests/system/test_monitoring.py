"""A real Prometheus scrapes a running system, and runs every query that we ship."""

import json
import re
import subprocess
from contextlib import closing, contextmanager
from typing import get_args

import httpx
import pytest
import yaml

from autoscaler.observability.health import Kind
from tests.system.synthetic import complete, synthetic_service
from tests.testbed import PROJECT, TESTBED
from tests.testbed.jobs import gpus
from tests.testbed.pretend_fleet import PretendFleet
from tests.testbed.product import Running, headrace, up, write
from tests.testbed.streams import steady_streams
from tests.testbed.waiting import free_port

pytestmark = pytest.mark.heavy
MONITORING = PROJECT / "manifests" / "monitoring"
PROMETHEUS_BIN = TESTBED / "prometheus" / "bin"
RETENTION = "autoscaling.knative.dev/scale-to-zero-pod-retention-period"
RULES = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["spec"]
ALERTS = {rule["alert"]: rule["expr"] for rule in RULES["groups"][0]["rules"]}
PANELS = json.loads((MONITORING / "grafana.json").read_text())["panels"]
needs_prometheus = pytest.mark.skipif(
    not PROMETHEUS_BIN.exists(), reason="needs Prometheus: tests/testbed/install.sh prometheus"
)


@pytest.fixture(scope="module")
def system(tmp_path_factory):
    """Runs services that queue and miss an objective, fail, give a GPU up, and wait for one."""
    one_gpu = {"resources": gpus(1)}
    demo = synthetic_service(model=one_gpu, containerConcurrency=1)
    demo["metadata"]["annotations"]["headrace.dev/slo-ttft"] = "100ms"
    kept = synthetic_service("kept", one_gpu, minReplicas=0)
    kept["metadata"]["annotations"][RETENTION] = "1h"
    broken = synthetic_service("broken", model={"args": ["--profile=absent"]})
    broken["metadata"]["annotations"]["headrace.dev/api-keys-file"] = "keys"
    folder = tmp_path_factory.mktemp("monitored")
    (folder / "keys").write_text("sk-free\nsk-limited name=limited rpm=1\n")
    write(folder / "all.yaml", demo, kept, broken)
    with up(folder, "--gpus=2", "--spares=0", env={"HEADRACE_LOG_FORMAT": "json"}) as running:
        running.replica = running.wait_for("demo", ready=1)["replicas"][0]
        assert complete(running, model="kept").is_success
        running.wait_for("kept", ready=1, needed=0)
        write(folder / "late.yaml", synthetic_service("late", one_gpu, minReplicas=2))
        write(folder / "refused.yaml", synthetic_service("refused", minReplicas=-1))
        running.wait_for("late", gpus=1, waiting_for_gpus=1)
        yield running


@pytest.fixture(scope="module")
def targets(system):
    """Gives the metrics addresses of the gateway, the autoscaler and a replica."""
    (gateway,) = system.processes("headrace gateway")
    gateway_admin_port = re.search(r"--admin-port=(\d+)", " ".join(gateway.cmdline()))[1]
    urls = [f"http://127.0.0.1:{gateway_admin_port}", system.admin_url, system.replica["url"]]
    return [url.removeprefix("http://") for url in urls]


@contextmanager
def running_prometheus(folder, *static_configs):
    """Yields a Prometheus that has our rules, and scrapes the targets every second."""
    write(folder / "rules.yaml", RULES)
    settings = {
        "global": {"scrape_interval": "1s"},
        "scrape_configs": [{"job_name": "headrace", "static_configs": list(static_configs)}],
        "rule_files": ["rules.yaml"],
    }
    port = free_port()
    command = [
        PROMETHEUS_BIN / "prometheus",
        f"--config.file={write(folder / 'settings.yaml', settings)}",
    ]
    command += [f"--storage.tsdb.path={folder}/data", f"--web.listen-address=127.0.0.1:{port}"]
    with closing(Running(command, port, {})) as prometheus:
        yield prometheus


def services_in(prometheus, query):
    """Returns the `service` label of each series for which the query has a value."""
    answer = prometheus.http.get("/api/v1/query", params={"query": query})
    assert answer.status_code != 400, answer.text
    series = answer.raise_for_status().json()["data"]["result"]
    return {s["metric"].get("service") for s in series if s["value"][1] != "NaN"}


@needs_prometheus
def test_every_panel_has_data_and_the_alerts_fire_for_the_right_services(system, targets, tmp_path):
    # The labels that the PodMonitor gives a replica.
    replica = {"targets": targets[2:], "labels": {"namespace": "default", "service": "demo"}}
    with running_prometheus(tmp_path, {"targets": targets[:2]}, replica) as prometheus:

        def firing_for(alert):
            return services_in(prometheus, ALERTS[alert])

        def after_failures(query):
            """Keeps errors and refusals recent, and returns the query's services."""
            for key in ("sk-free", "sk-limited"):
                body = {"model": "broken", "prompt": "a"}
                headers = {"authorization": f"Bearer {key}"}
                system.http.post("/v1/completions", json=body, headers=headers)
            return services_in(prometheus, query)

        with steady_streams(system.openai, 4, "demo"):
            for target in (target for panel in PANELS for target in panel["targets"]):
                query = re.sub(r"\$(namespace|service)", ".+", target["expr"])
                query = query.replace("$__rate_interval", "1m")
                prometheus.wait_until(
                    lambda query=query: after_failures(query), f"data for {query}"
                )
            expected_services = {
                "HeadraceAtMaximumAndQueueing": "demo",
                "HeadraceObjectiveMissed": "demo",
                "HeadraceServiceHasProblem": "broken",
                "HeadraceWaitingForGPUs": "late",
                "HeadraceErrors": "broken",
                "HeadraceManifestRefused": None,
                "HeadracePoolFull": None,
                "HeadraceTeamAtLimit": None,
            }
            for alert, service in expected_services.items():
                prometheus.wait_until(
                    lambda a=alert, s=service: s in after_failures(ALERTS[a]), f"{alert} to fire"
                )
                if service != "demo":
                    assert "demo" not in firing_for(alert)
        # These have the same query as the first five, but for the kind of condition.
        quiet = {"ReplicaStalled", "ReplicasCrashing", "ReplicaStuckStarting", "CanaryRolledBack"}
        quiet = {f"Headrace{name}" for name in (*quiet, "GatewaysSilent", "NoLeader")}
        assert {*expected_services, *quiet} == set(ALERTS)
        assert not any("demo" in firing_for(alert) for alert in quiet)


@needs_prometheus
def test_the_alerts_and_status_say_when_the_gateways_or_the_leader_are_gone(tmp_path):
    fleet = PretendFleet(tmp_path)
    fleet.put("n/a")
    with running_prometheus(tmp_path, {"targets": [fleet.url.removeprefix("http://")]}) as server:

        def wait_for_only(*alerts):
            def firing():
                names = ("HeadraceGatewaysSilent", "HeadraceNoLeader")
                return tuple(name for name in names if services_in(server, ALERTS[name]))

            server.wait_until(lambda: firing() == alerts, f"only {alerts} to fire")

        with fleet.serving():
            wait_for_only()
            fleet.gateway_answers = False
            wait_for_only("HeadraceGatewaysSilent")
            assert "No gateway answers" in headrace("status", "--url", fleet.url).stdout
            assert "No gateway answers" in headrace("status", "--url", fleet.url, "--json").stderr
        wait_for_only("HeadraceNoLeader")


def test_every_kind_of_condition_has_one_alert():
    form = r'max by \(namespace, service\) \(headrace_autoscaler_condition{kind=~?"(.+)"}\)'
    matches = filter(None, (re.fullmatch(form, query) for query in ALERTS.values()))
    assert sorted(k for match in matches for k in match[1].split("|")) == sorted(get_args(Kind))


def test_a_hand_over_is_on_the_timelines_of_both_services(system):
    def hand_overs(name):
        history = system.http.get(f"{system.admin_url}/history/default/{name}").json()
        return [e for e in history.get("events", []) if e["kind"] == "hand-over"]

    for name, text in (
        ("kept", "GPUs go to default/late"),
        ("late", "GPUs come from default/kept"),
    ):
        (event,) = system.wait_until(lambda name=name: hand_overs(name), "the hand-over")
        assert event["text"] == text and "it was only kept" in event["detail"]


@needs_prometheus
def test_metrics_follow_prometheus_conventions(system, targets):
    system.http.post("/v1/completions", json={"model": "demo", "prompt": "a", "stream": True})
    for target in targets:
        text = httpx.get(f"http://{target}/metrics", timeout=60).text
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
