import itertools
import json
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace_core.errors import BadInput
from loadtest.simulator.prefixes import SimulatedPrefixCache, prefix_hashes_of
from loadtest.simulator.simulation import simulate
from loadtest.workload import ScheduledRequest, Workload
from manifests.spec import Scaling
from tests.loadtest.test_simulator import setup
from tests.loadtest.test_traces import open_text
from tests.testbed.product import headrace, manifest, write

pytestmark = pytest.mark.heavy

PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
TIMES_S = [n * 1.75 for n in range(120)]


def jsonl(times, heading="timestamp"):
    rows = ({heading: time, "input_length": 9, "output_length": 9} for time in times)
    return "".join(json.dumps(row) + "\n" for row in rows)


def csv(times, heading="timestamp"):
    return f"{heading},input_length,output_length\n" + "".join(f"{time},9,9\n" for time in times)


def times_of(trace):
    return [request.at_s for request in trace.draw(0).requests]


@given(
    st.sampled_from([jsonl, csv]),
    st.sampled_from(list(PER_SECOND)),
    st.integers(1_100_000_000, 3_000_000_000),
    st.lists(st.integers(1, 10**8), min_size=1, max_size=9),
)
def test_unix_times_are_read_in_any_unit(tmp_path_factory, layout, unit, start_s, offsets_ms):
    offsets_ms = sorted([0, *offsets_ms])
    times_ms = [start_s * 1000 + offset for offset in offsets_ms]
    times = [t / 1000 if unit == "s" else t * PER_SECOND[unit] // 1000 for t in times_ms]
    trace = open_text(tmp_path_factory.getbasetemp(), layout(times))
    assert times_of(trace) == pytest.approx([offset / 1000 for offset in offsets_ms], abs=2e-5)
    assert not trace.warnings


@given(
    st.sampled_from([jsonl, csv]),
    st.sampled_from(list(PER_SECOND)),
    st.integers(20, 200),
    st.floats(-1.9, 1.9),
)
def test_offsets_are_never_misread_in_silence(tmp_path_factory, layout, unit, count, log_gap_s):
    times_s = [round(n * 10**log_gap_s + 0.001, 3) for n in range(count)]
    times = [t if unit == "s" else round(t * PER_SECOND[unit]) for t in times_s]
    folder, expected = tmp_path_factory.getbasetemp(), pytest.approx(times_s[-1] - times_s[0])
    trace = open_text(folder, layout(times))
    assert times_of(trace)[-1] == expected or "--trace-time-unit" in trace.warnings[0]
    stated = open_text(folder, layout(times), time_unit=unit)
    assert (times_of(stated)[-1], stated.warnings) == (expected, [])


@pytest.mark.parametrize(
    ("layout", "heading", "per_second"),
    [
        (jsonl, "timestamp", 1),
        (jsonl, "timestamp", 1000),
        (csv, "timestamp", 1),
        (csv, "timestamp_ms", 1000),
        (csv, "Time (\xb5s)", 10**6),
        (jsonl, "arrivalTimeMs", 1000),
        (jsonl, "time in nanoseconds", 10**9),
    ],
)
def test_a_clear_unit_needs_no_warning(tmp_path, layout, heading, per_second):
    trace = open_text(tmp_path, layout([t * per_second for t in TIMES_S], heading))
    assert (times_of(trace), trace.warnings) == (TIMES_S, [])


@pytest.mark.parametrize(
    ("text", "last_s", "warning"),
    [
        (jsonl(range(0, 240, 2)), 238, "as seconds, 120 requests in 3.97 minutes, and not as mil"),
        (jsonl(t * 1000 + 0.5 for t in TIMES_S), 208.25, "as milliseconds"),
        (csv(t * 1e6 for t in TIMES_S), 208.25, "as microseconds"),
        (csv(TIMES_S, "time_ms"), 208.25, "as seconds"),
        (csv((t + 1.7e9 for t in TIMES_S), "time_ms"), 208.25, "Unix seconds, despite"),
        (csv([0, 3600, 7200]), 7200, "as seconds, 3 requests in 2 hours, and not as milliseconds"),
        (csv([45000.25, 45000.5]), 21_600, "spreadsheet's days"),
    ],
    ids=range(7),
)
def test_a_doubtful_unit_is_named(tmp_path, text, last_s, warning):
    trace = open_text(tmp_path, text)
    assert times_of(trace)[-1] == last_s
    assert warning in trace.warnings[0]


@pytest.mark.parametrize("rate", [101, 150, 900])
@pytest.mark.parametrize(("layout", "heading"), [(jsonl, "t"), (csv, "t_ms"), (csv, "t_us")])
def test_whole_seconds_of_a_busy_service_are_seconds(tmp_path, layout, heading, rate):
    times = [n // rate for n in range(20 * rate + 1)]
    trace = open_text(tmp_path, layout(times, heading))
    assert times_of(trace)[-1] == 20
    assert "and not as" in trace.warnings[0]


def test_whole_numbers_that_may_be_a_busy_services_milliseconds_say_so(tmp_path):
    (warning,) = open_text(tmp_path, csv(range(0, 20_000, 5))).warnings
    assert "not as milliseconds, 4,000 requests in 20 seconds" in warning


def test_a_span_too_small_for_any_unit_is_a_burst(tmp_path):
    assert times_of(open_text(tmp_path, csv([0, 1e-320]))) == [0, 0]


@pytest.mark.parametrize("layout", [csv, jsonl])
@pytest.mark.parametrize(
    ("first", "last", "span_s"),
    [
        (20240510235959, 20240511000001, 2),
        (20240510125959.5, 20240510130001, 1.5),
        (20240510125959500, 20240510130001000, 1.5),
        ("20240510 125959", "20240510 130001", 2),
        (202405101259, 202405101301, 120),
        (2024053123, 2024060101, 7200),
        (20240531, 20240601, 86_400),
    ],
)
def test_dates_without_separators_are_dates(tmp_path, layout, first, last, span_s):
    trace = open_text(tmp_path, layout([first, last]))
    assert times_of(trace) == [0, span_s]
    assert "read as dates" in trace.warnings[0]


def test_numbers_stay_numbers_if_one_is_no_date_or_their_unit_is_stated(tmp_path):
    assert times_of(open_text(tmp_path, csv([20240510, 20240550]))) == [0, 40]
    assert times_of(open_text(tmp_path, csv([20240531, 20240601]), time_unit="s")) == [0, 70]


def clock(time_s):
    return f"{time_s // 3600 % 24:02}:{time_s // 60 % 60:02}:{time_s % 60:02}"


@given(st.integers(0, 86_399), st.lists(st.integers(1, 3599), max_size=60), st.booleans())
def test_times_of_day_in_order_may_pass_any_midnights(tmp_path_factory, start_s, gaps_s, reverse):
    offsets_s = [0, *itertools.accumulate(gaps_s)]
    times = [clock(start_s + offset_s) for offset_s in sorted(offsets_s, reverse=reverse)]
    trace = open_text(tmp_path_factory.getbasetemp(), csv(times))
    # Two rows, the later first, cannot be told from two in order that are nearly a day apart.
    if not (reverse and len(times) == 2):
        assert times_of(trace) == offsets_s
        assert bool(trace.warnings) == (start_s + offsets_s[-1] >= 86_400)


@pytest.mark.parametrize(("start_s", "span_s"), [(86_370, 60), (79_200, 14_400), (0, 86_400)])
def test_unsorted_times_of_day_begin_after_a_long_pause(tmp_path, start_s, span_s):
    offsets_s = list(range(0, span_s, span_s // 60))
    times = [clock(start_s + offset_s) for offset_s in random.Random(0).sample(offsets_s, 60)]
    assert times_of(open_text(tmp_path, csv(times))) == offsets_s


@pytest.mark.parametrize("generic", ["time", "seconds", "t"])
@pytest.mark.parametrize("name", ["start_time", "request_time", "created_at", "created"])
def test_a_generic_heading_gives_way_and_is_named(tmp_path, name, generic):
    text = f"{generic},{name},isl,osl\n3.5,1700000000,9,9\n1.5,1700000060,9,9\n"
    trace = open_text(tmp_path, text)
    assert times_of(trace) == [0, 60]
    assert f"taken to be {name!r}, and not {generic!r}" in trace.warnings[0]


def test_any_role_with_two_columns_is_named_but_no_column_that_is_absent(tmp_path):
    (warning,) = open_text(tmp_path, "t_s,isl,prompt_tokens,osl\n0,1,2,3\n").warnings
    assert "'prompt_tokens', and not 'isl'" in warning
    row = {"t_s": 0, "isl": 15_360, "osl": 1, "block_hashes": list(range(30))}
    draw, warnings = open_text(tmp_path, json.dumps(row))
    assert (len(draw(0).requests[0].blocks), warnings) == (30, [])


def test_a_sparse_sample_of_burstgpt_stays_in_seconds(tmp_path):
    text = csv(range(0, 5_000_000, 2000)).replace("input_length", "Request tokens")
    with pytest.raises(BadInput, match=r"58 days.*--trace-window.*read as seconds"):
        open_text(tmp_path, text)
    assert times_of(open_text(tmp_path, text, window_s=(0, 5000))) == [0, 2000, 4000]


def test_whole_seconds_since_midnight_are_not_a_spreadsheets_days(tmp_path):
    assert times_of(open_text(tmp_path, csv([45000, 45003, 45010]))) == [0, 3, 10]


def test_a_series_whose_periods_may_be_milliseconds_says_so(tmp_path):
    assert "16.7 hours a row" in open_text(tmp_path, "time,rate\n0,0\n60000,0\n").warnings[0]
    assert not open_text(tmp_path, "time,rate\n0,0\n3600,0\n").warnings


def test_a_series_whose_periods_contradict_its_heading_says_so(tmp_path):
    assert "16.7 hours a row" in open_text(tmp_path, "t_s,rate\n0,0\n60000,0\n").warnings[0]
    assert "0.06 seconds a row" in open_text(tmp_path, "t_ms,rate\n0,0\n60,0\n").warnings[0]


def with_blocks(prompts):
    """Returns a trace of prompts, each given as its length and its number of blocks."""
    rows = (
        {"t_s": n, "input_length": tokens, "output_length": 1, "hash_ids": list(range(blocks))}
        for n, (tokens, blocks) in enumerate(prompts)
    )
    return "".join(json.dumps(row) + "\n" for row in rows)


@given(
    st.sampled_from([1, 16, 48, 64, 100, 256, 512, 1024]),
    st.sampled_from([math.ceil, math.floor]),
    st.lists(st.integers(1, 3000), max_size=9),
)
def test_the_block_size_follows_from_the_lengths(tmp_path_factory, size, rounded, lengths):
    lengths = [*lengths, 30 * size - 1, 30 * size, 30 * size + 1, 31 * size + 1]
    text = with_blocks((tokens, rounded(tokens / size)) for tokens in lengths)
    draw, warnings = open_text(tmp_path_factory.getbasetemp(), text)
    assert ({request.block_tokens for request in draw(0).requests}, warnings) == ({size}, [])


def test_a_doubtful_block_size_is_named_and_an_impossible_one_refused(tmp_path):
    assert (
        "as 512 tokens; 64 fits too"
        in open_text(tmp_path, with_blocks([(130, 0), (50, 1), (64, 1)])).warnings[0]
    )
    assert "as 512 tokens" in open_text(tmp_path, with_blocks([(900, 2), (9000, 2)])).warnings[0]
    mixed = with_blocks([(320, 20), (5120, 10)])
    with pytest.raises(BadInput, match=r"no one block size fits.*--trace-block-tokens"):
        open_text(tmp_path, mixed)
    draw, (warning,) = open_text(tmp_path, mixed, block_tokens=16)
    assert draw(0).requests[0].block_tokens == 16 and "of 16 tokens, but" in warning


def test_block_ids_may_be_digests_and_may_be_in_a_csv(tmp_path):
    text = 't_s,isl,osl,hash_ids\n0,32,1,"[a1f, 7.0]"\n1,32,1,a1f 99e\n2,32,1,\n'
    first, second, third = (r.blocks for r in open_text(tmp_path, text).draw(0).requests)
    assert first[0] == second[0] and first[1] == 7 != second[1] and third == ()


def test_the_simulator_saves_only_the_shared_blocks_tokens():
    turns = [ScheduledRequest(at_s, 64, 1, (1, 2, at_s + 3, at_s + 4), 16) for at_s in (0, 10)]
    first, second = simulate(setup(Scaling(1, 1)), Workload(turns, 0)).outcomes
    assert first.first_token_s - second.first_token_s == pytest.approx(32 * 0.001)


def test_small_blocks_fill_the_cache_and_are_routed_by_their_tokens():
    def request(blocks):
        return ScheduledRequest(0, 16 * len(blocks), 1, tuple(blocks), 16)

    cache, prompt = SimulatedPrefixCache(1600), request(range(120))
    assert (cache.add(prompt), cache.add(prompt)) == (0, 100)
    assert prefix_hashes_of(prompt) == prefix_hashes_of(request([*range(100), 999]))
    assert prefix_hashes_of(prompt) != prefix_hashes_of(request([*range(40), *range(200, 280)]))


def test_commands_warn_of_a_doubtful_unit_and_take_a_stated_one(tmp_path):
    trace = tmp_path / "t.csv"
    trace.write_text(csv(range(0, 600, 60)))
    command = ["simulate", write(tmp_path / "m.yaml", manifest()), "--trace", trace, "--json"]
    guessed = headrace(*command)
    assert json.loads(guessed.stdout)["requests"] == 10 and "read as seconds" in guessed.stderr
    stated = headrace(*command, "--trace-time-unit=ms", "--trace-window=100ms-400ms")
    assert json.loads(stated.stdout)["requests"] == 5 and "read as" not in stated.stderr
    assert "is not a window" in headrace(*command, "--trace-window=2h-1h").stderr
