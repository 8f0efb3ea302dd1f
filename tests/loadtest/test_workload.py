import json
from datetime import datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace_core.errors import BadInput
from loadtest.generator.client import prompt_for
from loadtest.traces import read_trace
from loadtest.workload import Lengths, ScheduledRequest, from_requests, from_steps, parse_steps

START = datetime(2023, 11, 16, 23, 59, 58)
ROWS = [(0, 4808, 10), (0.5, 310, 1200), (3.25, 7, 44)]
EXPECTED = [ScheduledRequest(*row) for row in ROWS]


def table(date="%Y-%m-%d %H:%M:%S.%f", delimiter=",", number=str):
    rows = [["TIMESTAMP", "ContextTokens", "GeneratedTokens"]]
    rows += [
        [(START + timedelta(seconds=s)).strftime(date), number(p), number(o)] for s, p, o in ROWS
    ]
    return "".join(delimiter.join(row) + "\n" for row in rows)


CLEAN = table()
HEADER, *LINES = CLEAN.splitlines(keepends=True)
VARIATIONS = {
    "clean": CLEAN,
    "semicolons": table(delimiter=";", number=lambda n: f"{n:,}".replace(",", ".")),
    "tabs in utf-16": table(delimiter="\t").encode("utf-16"),
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "letter case": CLEAN.lower().replace("tokens", "_tokens"),
    "a title": "Tráfico de noviembre,,\n\n".encode("cp1252") + CLEAN.encode(),
    "blank rows": CLEAN.replace("\n", "\n,,\n\n"),
    "unsorted": HEADER + "".join(reversed(LINES)),
    "quoted thousands": table(number=lambda n: f'"{n:,}"'),
    "decimals": table(number=lambda n: f"{n}.0"),
    "american dates": table("%m/%d/%Y %I:%M:%S.%f %p"),
    "german dates": table("%d.%m.%Y %H:%M:%S.%f"),
    "iso dates": table("%Y-%m-%dT%H:%M:%S.%fZ"),
    "seconds": HEADER + "".join(f"{s},{p},{o}\n" for s, p, o in ROWS),
    "jsonl": "".join(
        json.dumps({"timestamp": s * 1000, "input_length": p, "output_length": o}) + "\n\n"
        for s, p, o in ROWS
    ),
}
VARIATIONS["jsonl under a comment"] = "# from the gateway\n" + VARIATIONS["jsonl"]


@pytest.fixture
def read(tmp_path):
    def read(data, **scales):
        (tmp_path / "t").write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_trace(tmp_path / "t", Lengths(), 0, **scales)

    return read


@pytest.mark.parametrize("variation", VARIATIONS)
def test_a_trace_reads_the_same_however_it_was_saved(read, variation):
    assert read(VARIATIONS[variation]).requests == EXPECTED


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("310", "many"), ":3: ContextTokens: 'many' is not a number"),
        (CLEAN.replace(",44", ""), ":4: GeneratedTokens: '' is not a number"),
        (CLEAN.replace("310", "-1"), ":3: ContextTokens"),
        (table("%M:%S.0"), ":2: TIMESTAMP: .*hours, minutes and seconds"),
        (
            HEADER + "01/02/2024 10:00:00,1,1\n02/02/2024 10:00:00,1,1",
            ":2: .*day/month or month/day",
        ),
        (HEADER, "no rows"),
        ("a,b\n1,2", "no header found"),
        ('{"timestamp": 0}', ":1: the field 'input_length' is missing"),
        ('{"timestamp": 0, "input_length": null}', ":1: .*input_length: 'None' is not a number"),
        ('[{"timestamp": 0}]', ":1: is a JSON array"),
        ("t_s,rate_rps\n0,1\n0,2", ":3: this time is given twice"),
        ("t_s,rate_rps\n0,1e9\n600,1", "over the limit"),
    ],
    ids=range(12),
)
def test_a_bad_trace_names_its_line_and_cause(read, text, message):
    with pytest.raises(BadInput, match=message):
        read(text)


@given(st.integers(0, len(CLEAN)), st.integers(0, 9), st.text(',;"\n\0 -:.19e{', max_size=4))
def test_any_damage_gives_a_schedule_or_a_clear_error(tmp_path_factory, at, cut, insert):
    file = tmp_path_factory.getbasetemp() / "damaged.csv"
    file.write_text(CLEAN[:at] + insert + CLEAN[at + cut :])
    try:
        requests = read_trace(file, Lengths(), 0).requests
    except BadInput as error:
        assert str(error).startswith((str(file), "that lasts"))
    else:
        assert requests == sorted(requests) and requests[0].at_s == 0


def test_a_series_of_rates_is_steps(read):
    clean = read("t_s,rate_rps\n0,2.5\n600,10\n", rate_scale=2, time_scale=0.5)
    assert clean == from_steps(parse_steps("5m@5,5m@20"), Lengths(), 0)
    assert read("t_s;rate\n0;0,5\n1.200;1\n").duration_s == 2400
    assert clean == read("T_S;Rate_RPS\n600;10\n0;2,500\n", rate_scale=2, time_scale=0.5)


def test_steps_ramps_and_bursts_have_their_rates_and_a_seed_fixes_them():
    steps, lengths = parse_steps("100s@20, burst@50, 100s@0-40"), Lengths(100, 10, spread=0.5)
    workload = from_steps(steps, lengths, 1)
    counts = [sum(a <= r.at_s < a + 50 for r in workload.requests) for a in range(0, 200, 50)]
    assert counts == pytest.approx([1000, 1000, 550, 1500], rel=0.1)
    assert sum(request.at_s == 100 for request in workload.requests) == 50
    assert sum(r.prompt_tokens for r in workload.requests) / sum(counts) == pytest.approx(
        100, rel=0.03
    )
    assert workload == from_steps(steps, lengths, 1) != from_steps(steps, lengths, 2)


@pytest.mark.parametrize(
    "text", ["", "60s", "60s@", "@2", "60x@2", "60s@-1", "60s@nan", "burst@1.5"]
)
def test_bad_steps_are_refused(text):
    with pytest.raises(BadInput, match="write it like"):
        parse_steps(text)


def test_scaling_a_trace_changes_rate_and_duration_apart():
    requests = [ScheduledRequest(second, 1, 1) for second in range(1001)]
    scaled = from_requests(requests, 0, rate_scale=5, time_scale=0.5)
    assert (len(scaled.requests), scaled.duration_s) == (pytest.approx(2500, rel=0.03), 500)


def test_prompts_share_the_prefixes_that_the_trace_says():
    first, second = (
        prompt_for(ScheduledRequest(0, 1100, 1, (7, last)), str(last)).split() for last in (8, 9)
    )
    assert len(first) == 1100
    assert first[:512] == second[:512] and first[512:530] != second[512:530]
