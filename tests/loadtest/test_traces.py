import json
from datetime import datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace_core.errors import BadInput
from loadtest.traces import read_trace
from loadtest.workload import Lengths, ScheduledRequest, from_steps, parse_steps

START = datetime(2023, 11, 16, 23, 59, 58)
ROWS = [(0, 4808, 10), (0.5, 310, 1200), (3.25, 7, 44)]
EXPECTED = [ScheduledRequest(*row) for row in ROWS]


def table(date="%Y-%m-%d %H:%M:%S.%f", delimiter=",", number=str):
    """Returns ROWS as an Azure trace, with its dates and numbers in the given formats."""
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
def test_any_damage_gives_a_schedule_or_a_clear_error(tmp_path_factory, start, cut, insert):
    file = tmp_path_factory.getbasetemp() / "damaged.csv"
    file.write_text(CLEAN[:start] + insert + CLEAN[start + cut :])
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
