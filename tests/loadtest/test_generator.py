import asyncio
import json
import signal

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Server

from loadtest.generator.client import Target
from loadtest.generator.generator import Generator
from loadtest.generator.sweep import Level, fit_error, fit_profile, recommend
from loadtest.report.page import html_report
from loadtest.results import FleetSample, Objective, Outcome, Run, load_run
from loadtest.summary import summarize
from loadtest.workload import ScheduledRequest, Workload
from serve.engines.profile import read_profile
from tests.testbed.product import HEADRACE, QUICK, Running, headrace, manifest, replica, up, write

TOKEN = b'data: {"choices": [{"delta": {"content": "a"}}]}\r\n\r\n'
END = b'data: {"choices": [{"delta": {}, "finish_reason": "stop"}]}\n\n'
USAGE = b'data: {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 7}}\n\n'


async def run_against(handler, requests, late_s=0):
    app = web.Application()
    app.router.add_post("/v1/chat/completions", handler)
    async with Server(app) as server:
        target = Target(str(server.make_url("")), "demo")
        async with target.session() as session:
            generator = Generator(session, target, 0, "demo")
            workload = Workload([ScheduledRequest(-late_s, 5, 5)] * requests, 0)
            await generator.measure(generator.open_loop(workload), None)
    return generator.run


@pytest.mark.parametrize(
    ("status", "body", "failure", "tokens"),
    [
        (200, TOKEN + TOKEN + END + USAGE + b"data: [DONE]\n\n", "", 7),
        (200, TOKEN + TOKEN + END, "", 2),
        (200, TOKEN + b"data: [DONE]\n\n", "the stream ended early", 1),
        (200, TOKEN + b'data: {"error": {"message": "died"}}\n\n', "error event: died", 1),
        (200, b"data: <html>\n\n", "the stream is not OpenAI's", 0),
        (200, b"x" * (2 << 20), "the stream is not OpenAI's", 0),
        (200, TOKEN + END + USAGE.replace(b"7", b'"many"'), "", 1),
        (429, b'{"error": {"message": "over 17 waiting"}}', "HTTP 429: over N waiting", 0),
    ],
    ids=range(8),
)
async def test_answers_are_judged_by_how_they_end(status, body, failure, tokens):
    async def answer(request):
        return web.Response(status=status, body=body)

    (outcome,) = (await run_against(answer, 1)).outcomes
    assert (outcome.failure, outcome.output_tokens) == (failure, tokens)


async def test_a_server_that_does_not_stream_is_told_from_one_that_broke_off():
    async def answer(request):
        return web.json_response({"choices": [{"message": {"content": "a"}}]})

    (outcome,) = (await run_against(answer, 1)).outcomes
    assert outcome.failure == "the stream is not OpenAI's"


async def test_the_loop_is_open_and_lateness_counts_against_the_latency():
    everyone = asyncio.Barrier(200)

    async def answer_when_all_have_asked(request):
        await everyone.wait()
        return web.Response(body=TOKEN + END)

    summary = summarize(await run_against(answer_when_all_have_asked, 200, late_s=60), Objective())
    assert (summary["requests"], summary["failed"], summary["slo_attainment"]) == (200, 0, 0)
    assert summary["ttft_s"]["p50"] > 60 and summary["generator_behind"]


def test_text_from_a_server_stays_text_in_the_report():
    attack = "<script>alert(1)</script>"
    samples = [FleetSample(0, 1, 1, 1, 0, 0), FleetSample(1, 1, 2, 2, 0, 0, attack)]
    run = Run(attack, 1, 5, False, [Outcome(0, 1, 0, None, 1, attack)], samples)
    page = html_report([run], [summarize(run, Objective())], Objective())
    assert "<script" not in page and page.count("&lt;script&gt;") == 4
    assert "Failures a second" in page


def test_a_profile_is_recovered_from_its_own_levels():
    def level(users):
        per_token_s = 0.02 + 0.001 * users + 0.0002 * 500 * (users - 1) / 100
        return Level(users, 1 if users < 64 else 0.5, 0.021 + 0.0002 * 500, per_token_s, 500, 100)

    levels = [level(users) for users in (1, 2, 4, 8, 16, 32, 64)]
    profile = fit_profile(levels)
    found = profile.step_s, profile.step_per_sequence_s, profile.prompt_token_s
    assert found == pytest.approx((0.02, 0.001, 0.0002))
    assert fit_error(profile, levels) < 1e-9
    assert recommend(levels, Objective()) == 22


@pytest.mark.heavy
def test_against_headrace_it_records_the_fleet_and_ctrl_c_keeps_what_was_measured(tmp_path):
    file = write(
        tmp_path / "m.yaml", manifest(model={"args": [QUICK]}, maxReplicas=2, scaleTarget=2)
    )
    records, report = tmp_path / "r.jsonl", tmp_path / "r.html"
    with up(file, "--engine=synthetic") as system:
        system.wait_for(ready=1)
        command = ["load", system.url, "--model=demo", "--admin-url", system.admin_url]
        done = headrace(*command, "--steps=1s@20", "--output-tokens=3", "--json", "--slo-e2e=5m")
        summary = json.loads(done.stdout)
        assert (done.returncode, summary["failed"], summary["slo_attainment"]) == (0, 0, 1)
        assert headrace(*command, "--steps=burst@1", "--slo-ttft=0.001ms").returncode == 1

        endless = ["--concurrency=4", "--duration=1h", "--records", records, "--report", report]
        load = Running([*HEADRACE, *command, *endless], 0, {})
        try:
            system.wait_for(ready=2)
            load.process.send_signal(signal.SIGINT)
            assert load.process.wait() == 130
        finally:
            load.close()
    run = load_run(records)
    assert run.interrupted and {outcome.output_tokens for outcome in run.outcomes} == {128}
    assert max(sample.desired for sample in run.samples) == 2
    assert "1 to 2" in report.read_text()


@pytest.mark.heavy
def test_a_sweep_stops_at_the_first_miss_and_saves_a_profile(tmp_path):
    with replica("none", "--engine=synthetic", "--max-concurrency=5", "--", QUICK) as server:
        options = ["--sweep", "--duration=1s", "--output-tokens=8", "--slo-e2e=5m", "--json"]
        done = headrace("load", server.url, "--model=demo", *options, "--profile", tmp_path / "p")
    result = json.loads(done.stdout)
    assert [level["concurrency"] for level in result["levels"]] == [1, 2, 4, 8]
    assert result["scale_target"] == 1
    assert read_profile(str(tmp_path / "p")).model_dump() == result["profile"]


def test_a_server_that_is_not_there_is_named():
    done = headrace("load", "http://127.0.0.1:1", "--model=demo", "--steps=1s@5")
    assert (done.returncode, "no answer from http://127.0.0.1:1" in done.stderr) == (1, True)
