"""Programs that were written against the release still work. See record.py for the fixtures."""

import json
import math

import pytest

from tests.compat import probes, server_probes
from tests.compat.checkout import TODAY
from tests.compat.compare import assert_compatible, recorded

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def commands():
    return TODAY.introspect("commands")


def test_commands_keep_their_options_and_defaults(commands):
    old = recorded("commands")
    assert_compatible({name: {"parameters": old[name]["parameters"]} for name in old}, commands)


def test_no_command_demands_more_than_it_did(commands):
    def span(command, parameter):
        low, high = command["ranges"].get(parameter, [None, None])
        return -math.inf if low is None else low, math.inf if high is None else high

    for name, old in recorded("commands").items():
        assert set(commands[name]["required"]) <= set(old["required"]), name
        for parameter in old["parameters"]:
            (old_low, old_high), (low, high) = span(old, parameter), span(commands[name], parameter)
            assert low <= old_low and high >= old_high, f"{name} {parameter} has a narrower range"


def test_the_command_lines_of_the_releases_pods_mean_the_same():
    old = recorded("pod-commands")
    new = TODAY.introspect("parse", json.dumps([command["line"] for command in old]))
    for before, after in zip(old, new, strict=True):
        assert_compatible(before, after)


def test_commands_keep_their_json_keys():
    assert_compatible(recorded("command-json"), probes.command_json(TODAY))


def test_python_names_keep_their_signatures():
    old, new = recorded("python-names"), TODAY.introspect("python-names")
    assert_compatible(old, new)
    for method, parameters in old["JobClient"].items():
        required = {
            name for name, facts in new["JobClient"][method].items() if "default" not in facts
        }
        assert required <= parameters.keys(), f"JobClient.{method} has a new required parameter"


def test_a_local_job_ends_with_the_same_status_and_logs():
    assert_compatible(recorded("local-job"), TODAY.introspect("local-job"))


def test_alerts_keep_their_names():
    assert_compatible(recorded("alerts"), probes.alerts(TODAY))


def test_gateway_and_replica_keep_their_routes_metrics_and_log_fields():
    old = {name: recorded(name) for name in ("gateway", "replica")}
    assert_compatible(old, server_probes.replica_and_gateway(TODAY))


def test_a_gangs_rank_tells_its_peers_the_same():
    assert_compatible(recorded("gang-rank"), server_probes.gang_rank(TODAY))


def test_the_admin_port_status_and_load_keep_their_keys(tmp_path):
    assert_compatible(recorded("up"), server_probes.up(TODAY, tmp_path))
