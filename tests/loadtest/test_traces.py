import gzip
import json
from datetime import datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace_core.errors import BadInput
from loadtest import trace_table, workload
from loadtest.traces import TraceOptions, open_trace, read_trace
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
VARIATIONS |= {
    "azure 2024": table("%Y-%m-%d %H:%M:%S.%f+00:00"),
    "azure multimodal": "TIMESTAMP,NumImages,ContextTokens,GeneratedTokens\n"
    + "".join(line.replace(",", "Z,2,", 1).replace(" ", "T") for line in LINES),
    "burstgpt": "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,"
    "Total tokens,Log Type\n"
    + "".join(f"{s + 2e7},,9,large,{p},{o},{p + o},API log\n" for s, p, o in ROWS),
    "vidur": "arrived_at,num_prefill_tokens,num_decode_tokens\n"
    + "".join(f"{s},{p},{o}\n" for s, p, o in ROWS),
    "splitwise": "request_id,arrival_timestamp,batch_size,prompt_size,token_size\n"
    + "".join(f"4,{s},1,{p},{o}\n" for s, p, o in ROWS),
    "a latency beside the time": "time_ms,timestamp,isl,osl\n"
    + "".join(f"70,{s},{p},{o}\n" for s, p, o in ROWS),
    "jsonl with dates": "".join(
        json.dumps({"Time": str(START + timedelta(seconds=s)), "inputTokens": p, "outputTokens": o})
        + "\n"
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
        ("", "is empty"),
        ("Export\ntime;words;output_len\n1;2;3", ":2: .*'time', 'words'.* for the prompt's tokens"),
        ('{"id": 0, "input_length": 1, "output_length": 1}', ":1: .*'id'.* for the arrival time"),
        (VARIATIONS["jsonl"] + '{"timestamp": 0}', ":7: the field 'input_length' is missing"),
        (VARIATIONS["jsonl"] + "[1]", ":7: not one JSON object"),
        (VARIATIONS["jsonl"].replace("310", "null"), ":3: input_length: 'None' is not a number"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("PAR1", "Parquet"),
        (CLEAN + "#REF!,1,1", ":5: TIMESTAMP: '#REF!'"),
        (HEADER + "".join(f"{n}000000,1,1\n" for n in range(5)), "46 days.*--trace-window"),
        ('[{"timestamp": 0}]', ":1: is a JSON array"),
        ("t_s,rate_rps\n0,1\n0,2", ":3: this time is given twice"),
        ("t_s,rate_rps\n0,1e9\n600,1", "over the limit"),
    ],
    ids=range(19),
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
        assert str(error).startswith(str(file))
    else:
        assert requests == sorted(requests) and requests[0].at_s == 0


def test_a_series_of_rates_is_steps(read):
    clean = read("t_s,rate_rps\n0,2.5\n600,10\n", rate_scale=2, time_scale=0.5)
    assert clean == from_steps(parse_steps("5m@5,5m@20"), Lengths(), 0)
    assert read("t_s;rate\n0;0,5\n1.200;1\n").duration_s == 2400
    assert clean == read("T_S;Rate_RPS\n600;10\n0;2,500\n", rate_scale=2, time_scale=0.5)


@pytest.mark.parametrize(
    "text",
    [
        "0,2,0.9,Gamma,1.2,0.4\n600,0,0,,0,0\n1200,1,1.1,Weibull,0.9,1\n",
        "minute,time (min),requests per minute\n7,0,120\n8,10,0\n9,20,60\n",
        "timestamp,qps\n1700000000000,2\n1700000600000,0\n1700001200000,1\n",
        "t_s,model,rate_rps\n0,a,1.5\n0,b,0.5\n600,a,0\n1200,b,1\n",
        '{"t_ms": 0, "rps": 2}\n{"t_ms": 600000, "rps": 0}\n{"t_ms": 1200000, "rps": 1}\n',
    ],
    ids=["servegen", "minutes", "epoch", "models", "jsonl"],
)
def test_a_series_of_rates_reads_the_same_in_any_layout(read, text):
    assert read(text) == from_steps(parse_steps("10m@2,10m@0,10m@1"), Lengths(), 0)


def test_a_gzipped_trace_is_unpacked_up_to_the_limit(tmp_path, monkeypatch):
    file, packed = tmp_path / "t.csv.gz", gzip.compress((CLEAN + "\n" * 5000).encode())
    file.write_bytes(packed)
    assert read_trace(file, Lengths(), 0).requests == EXPECTED
    file.write_bytes(packed[:-9])
    with pytest.raises(BadInput, match="cannot be unpacked"):
        read_trace(file, Lengths(), 0)
    file.write_bytes(packed)
    monkeypatch.setattr(trace_table, "MAX_FILE_BYTES", 1000)
    with pytest.raises(BadInput, match="larger than the limit"):
        read_trace(file, Lengths(), 0)


def open_text(folder, text, **options):
    (folder / "t").write_text(text)
    return open_trace(folder / "t", Lengths(), 1, 1, TraceOptions(**options))


def test_points_in_a_file_with_semicolons_are_settled_by_its_other_cells(tmp_path):
    def read(rows):
        draw, warnings = open_text(tmp_path, "t_s;isl;osl\n" + rows)
        return draw(0).duration_s, ["point in 1.250" in warning for warning in warnings]

    assert read("0;9;9\n1.250;2.048;9") == (1250, [])
    assert read("0.25;9;9\n1.250;9;9") == (1, [])
    assert read("0;9;9\n1.250;9;9") == (1.25, [True])


def test_failed_requests_still_arrive_and_are_counted_in_a_warning(tmp_path):
    text = "Timestamp,Request tokens,Response tokens\n3,40,9\n4,0,0\n6,70,0\n"
    draw, (warning,) = open_text(tmp_path, text)
    assert [request[:3] for request in draw(0).requests] == [(0, 40, 9), (1, 1, 1), (3, 70, 1)]
    assert "2 of 3 requests have a length of 0" in warning


def test_a_window_takes_a_part_of_a_trace_that_is_too_long_as_a_whole(tmp_path):
    rows = [(9e6, 1), (500, 2), (4130, 3), (4100, 4), (4200, 5)]
    text = "t_s,isl,osl\n" + "".join(f"{at_s},{tokens},1\n" for at_s, tokens in rows)
    draw, _ = open_text(tmp_path, text, window_s=(3600, 3700))
    assert draw(0).requests == [ScheduledRequest(0, 4, 1), ScheduledRequest(30, 3, 1)]
    with pytest.raises(BadInput, match="no row in that window"):
        open_text(tmp_path, text, window_s=(10, 20))
    draw, _ = open_text(tmp_path, "t_s,rps\n0,1\n600,2\n1200,3\n", window_s=(540, 720))
    assert draw(0) == from_steps(parse_steps("1m@1,2m@2"), Lengths(), 0)


def test_too_many_rows_are_refused_before_any_is_parsed(read, monkeypatch):
    monkeypatch.setattr(workload, "MAX_REQUESTS", 10)
    with pytest.raises(BadInput, match=r"11 requests, over the limit.*--trace-window"):
        read(HEADER + "bad,bad,bad\n" * 11)
