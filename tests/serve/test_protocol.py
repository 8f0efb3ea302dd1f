import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from serve.protocol import LoadCounters, LoadReport

REPORT = {
    "boot_id": "b00t",
    "uptime_s": 1.5,
    "services": {"a/b": LoadCounters(arrivals=3)._asdict()},
    "canaries": {},
}


@given(st.lists(st.floats(0, 1e12), min_size=9, max_size=9))
def test_a_load_report_survives_its_json(values):
    services = {"a/b": LoadCounters(*values), "c/d": LoadCounters()}
    report = LoadReport("b00t", 1.5, services, canaries={"a/b": LoadCounters(arrivals=1)})
    report = report._replace(cpu_seconds=values[0], memory_share=values[1])
    assert LoadReport.from_json(report.to_json()) == report


def test_fields_that_a_later_release_adds_to_a_load_report_are_ignored():
    later = REPORT | {"zone": "a", "services": {"a/b": {"tokens": 9} | REPORT["services"]["a/b"]}}
    report = LoadReport.from_json(json.dumps(later).encode())
    assert report == LoadReport("b00t", 1.5, {"a/b": LoadCounters(arrivals=3)})


def test_an_older_gateway_s_cpu_is_unknown_and_not_zero():
    report = LoadReport.from_json(json.dumps(REPORT).encode())
    assert (report.cpu_seconds, report.memory_share) == (None, 0)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "# TYPE headrace_gateway_uptime_seconds gauge",
        "[]",
        '{"error": {"message": "Not Found"}}',
        json.dumps(REPORT | {"uptime_s": None}),
        json.dumps(REPORT | {"services": []}),
        json.dumps(REPORT | {"services": {"a/b": {"arrivals": 1}}}),
        json.dumps(REPORT | {"canaries": {"a/b": dict.fromkeys(LoadCounters._fields, "many")}}),
        json.dumps(REPORT | {"cpu_seconds": "much"}),
        json.dumps(REPORT | {"memory_share": None}),
    ],
    ids=range(10),
)
def test_what_is_not_a_load_report_is_refused(text):
    with pytest.raises(ValueError, match="not a gateway's load report"):
        LoadReport.from_json(text.encode())
