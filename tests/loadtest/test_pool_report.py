"""The summary, the records and the page of a pool's run."""

import json

import pytest

from headrace_core.errors import BadInput
from loadtest.pool_results import load_any_run, save_pool_run
from loadtest.pool_summary import summarize_pool
from loadtest.report.gpu_chart import gpu_bands
from loadtest.report.page import pool_html_report
from loadtest.results import Objective
from loadtest.simulator.pool import as_pool_run, simulate_pool
from tests.loadtest.fleets import gpu_setup, steps_for


def run_pool(setups, gpus, **steps):
    runs = simulate_pool(setups, steps_for(**steps)(0), gpus)
    return as_pool_run("headrace", gpus, setups, runs)


def own_objective(stated):
    return Objective(stated.ttft_s) if stated else Objective()


@pytest.fixture
def pool():
    """Two services that want the same two GPUs in turn, and one that nobody calls."""
    setups = [gpu_setup("a", gpus=2, ttft_s=30), gpu_setup("b"), gpu_setup("idle")]
    return run_pool(setups, 2, a="20s@1", b="100s@0,20s@1")


def test_each_request_is_judged_by_its_own_services_objective(pool):
    total = summarize_pool(pool, own_objective)
    a, b, idle = services = total["services"]
    assert [service["slo_met"] for service in services] == [True, False, True]
    assert not total["slo_met"] and b["slo_attainment"] < total["slo_attainment"] < 1
    for key in ("requests", "gpu_seconds", "replica_seconds", "starting_gpu_seconds"):
        assert total[key] == sum(service[key] for service in services) > 0
    assert (a["gpu_seconds"], a["preemptions"]) == (2 * a["replica_seconds"], {"kept": 1})
    assert (total["gpus"], total["peak_gpus"], idle["gpu_seconds"]) == (2, 2, 0)


def test_with_gpus_to_spare_nobody_gives_way():
    spare = run_pool([gpu_setup("a", gpus=2), gpu_setup("b")], None, a="20s@1", b="100s@0,20s@1")
    total = summarize_pool(spare, own_objective)
    assert (total["gpus"], total["peak_gpus"]) == (None, 3)
    assert not any(s["preempted_replicas"] or s["gpu_wait_s"] for s in total["services"])


def test_records_give_the_same_summary_and_a_cut_file_is_refused(pool, tmp_path):
    path = tmp_path / "records"
    save_pool_run(pool, path)
    assert summarize_pool(load_any_run(path), own_objective) == summarize_pool(pool, own_objective)
    lines = path.read_text().splitlines(keepends=True)
    last_service = max(n for n, line in enumerate(lines) if json.loads(line)["type"] == "service")
    for kept in (0, 1, last_service, len(lines) - 1):
        path.write_text("".join(lines[:kept]))
        with pytest.raises(BadInput, match="not a record written by --records"):
            load_any_run(path)
    path.write_text(lines[0].replace('"version": 1', '"version": 2'))
    with pytest.raises(BadInput, match="later release"):
        load_any_run(path)


def test_names_stay_text_in_the_page(pool):
    pool.label = pool.services[0].name = "<script>alert(1)</script>"
    page = pool_html_report([pool], [summarize_pool(pool, own_objective)])
    assert "<script" not in page and "&lt;script&gt;" in page
    assert "GPUs held by each service (dashed: the pool&#x27;s 2)" in page


def test_the_smallest_of_many_services_share_a_band():
    setups = [gpu_setup(f"m{n}", gpus=1 + (n > 5), min_replicas=1) for n in range(30)]
    pool = run_pool(setups, 54, m0="3s@1")
    bands = gpu_bands(pool, [service.name for service in pool.services])
    assert [band.name for band in bands] == [*(f"m{n}" for n in range(6, 30)), "6 others"]
    assert len({band.colour for band in bands}) == 25
    assert sum(band.gpus[0] for band in bands) == 54
