"""Traces whose `model` column splits them among services."""

import json

import pytest

from headrace_core.errors import BadInput
from loadtest.fleet_load import independent_draws
from loadtest.traces import TraceOptions, open_fleet_trace, read_trace
from loadtest.workload import Lengths
from manifests.spec import ServiceSpec

SERVICES = [
    ServiceSpec("chat", "default", "meta/llama", "", adapters=("sql",)),
    ServiceSpec("code", "default", "code", ""),
    ServiceSpec("idle", "default", "idle", ""),
]
CHAT, CODE, IDLE = (service.key for service in SERVICES)
HEADER = "time_s,model,prompt_tokens,output_tokens\n"
ROWS = [(100, "chat", 10, 1), (130, "code", 20, 2), (160, "chat", 30, 3), (190, "code", 40, 4)]
REQUESTS = HEADER + "".join(f"{t},{m},{p},{o}\n" for t, m, p, o in ROWS)
RATES = "t_s,model,rate_rps\n0,chat,2\n0,code,2\n100,chat,0\n100,code,4\n"


@pytest.fixture
def load(tmp_path):
    def load(text, services=SERVICES, seed=0, rate_scale=1, time_scale=1, window_s=None):
        path = tmp_path / "trace"
        path.write_text(text)
        options = TraceOptions(window_s=window_s)
        draws, _ = open_fleet_trace(path, Lengths(), rate_scale, time_scale, options, services)
        return independent_draws(draws)(seed)

    return load


def times(workloads):
    return {key: [r.at_s for r in workload.requests] for key, workload in workloads.items()}


def json_lines(rows):
    keys = ("time_s", "Model", "prompt_tokens", "output_tokens")
    return "".join(json.dumps(dict(zip(keys, row, strict=True))) + "\n" for row in rows)


def test_all_models_share_one_time_origin(load):
    assert times(load(REQUESTS)) == {CHAT: [0, 60], CODE: [30, 90], IDLE: []}
    assert times(load(REQUESTS, window_s=(20, 70))) == {CHAT: [30], CODE: [0], IDLE: []}
    stretched = load(REQUESTS, rate_scale=0.5, time_scale=2)
    assert times(stretched) == {CHAT: [0, 120], CODE: [60, 180], IDLE: []}


@pytest.mark.parametrize(
    "text",
    [
        json_lines(ROWS),
        "\ufeff" + REQUESTS.replace("\n", "\r\n"),
        REQUESTS.replace(",", " ; "),
        "Output Tokens,MODEL NAME,Prompt Tokens,Time (s)\n"
        + "".join(f'{o},"{m}",{p},{t}\n' for t, m, p, o in reversed(ROWS)),
        *(
            REQUESTS.replace("chat", name)
            for name in ("default/chat", "meta/llama", "sql", "default/chat/sql")
        ),
    ],
)
def test_ordinary_variations_give_the_same_workloads(load, text):
    assert load(text) == load(REQUESTS)


def test_rates_are_drawn_independently_and_whatever_the_order(load):
    drawn = times(load(RATES))
    assert len(drawn[CHAT]) == pytest.approx(200, rel=0.2) and max(drawn[CHAT]) < 100
    assert len(drawn[CODE]) == pytest.approx(600, rel=0.15) and not drawn[IDLE]
    assert not set(drawn[CHAT]) & set(drawn[CODE])
    header, *rows = RATES.splitlines(keepends=True)
    assert times(load(header + "".join(reversed(rows)), SERVICES[::-1])) == drawn
    assert times(load(RATES, seed=1)) != drawn


def test_rates_are_scaled_cut_and_added_for_two_names_of_a_service(load):
    late = load(RATES + "100,sql,1\n100,meta/llama,1\n", window_s=(150, 999), rate_scale=5)
    assert {workload.duration_s for workload in late.values()} == {50}
    assert len(late[CHAT].requests) == pytest.approx(500, rel=0.15)


def test_a_served_name_wins_over_another_services_name(load):
    services = [ServiceSpec("chat", "a", "x", ""), ServiceSpec("b", "a", "chat", "")]
    assert times(load(f"{HEADER}0,chat,1,1\n", services)) == {"a/chat": [], "a/b": [0]}


def test_an_ambiguous_name_is_refused(load):
    services = [ServiceSpec("chat", namespace, "chat", "") for namespace in "ab"]
    with pytest.raises(BadInput, match=r"trace:3: .*'chat' is ambiguous.* a/chat, b/chat"):
        load(f"{HEADER}0,a/chat,1,1\n1,chat,1,1\n", services)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (REQUESTS + "200,Chat,1,1\n201,zz,1,1\n", r":6: .* 'Chat' \(did you mean chat\?\), 'zz'\."),
        (RATES + "0,ghost,0\n", r":6: no manifest has the model 'ghost'"),
        (HEADER + "".join(f"{n},m{n},1,1\n" for n in range(500)), r":2: .*'m9' and 490 more\."),
        (REQUESTS + "200, ,1,1\n", ":6: the model is empty"),
        (json_lines([*ROWS, (200, None, 1, 1)]), ":5: the model is empty"),
        (RATES + "0,chat,1\n", ":6: this time is given twice"),
        (RATES.replace(",2\n", ",60000\n"), "12,000,400 requests, over the limit"),
    ],
    ids=["unknown", "unknown rate", "many", "empty", "null", "twice", "too many in all"],
)
def test_a_bad_trace_is_refused_with_its_cause(load, text, message):
    with pytest.raises(BadInput, match=message):
        load(text)


def test_many_services_for_weeks_are_refused(load):
    services = [*SERVICES, *(ServiceSpec(f"m{n}", "a", f"m{n}", "") for n in range(17))]
    with pytest.raises(BadInput, match=r"20 services for 23\.1 days each"):
        load("t_s,model,rate_rps\n0,chat,1\n1000000,chat,0\n", services)


def test_one_service_still_gets_every_row_whatever_its_model(tmp_path):
    path = tmp_path / "trace"
    path.write_text(json_lines(ROWS) + '{"time_s": 200, "prompt_tokens": 1, "output_tokens": 1}\n')
    assert len(read_trace(path, Lengths(), 0).requests) == 5
