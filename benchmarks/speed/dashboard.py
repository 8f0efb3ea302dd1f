"""Opens the dashboard of 1,000 services in Chromium, and measures its wait and its cost.

The autoscaler is real, and its fleet is stated: a replica and a GPU each, a tenth of them busy, 25
with a problem, and a month of usage for all.
"""

import sys
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

import psutil

from benchmarks.speed.row import CannotRun, Figure, interleave
from tests.testbed import browser
from tests.testbed.product import Running
from tests.testbed.waiting import free_port

SERVICES = 1000
RUN_S = 20
WARM_UP_S = 60  # a new autoscaler uses more CPU, which would count against the first measure
USAGE_RUN_S = 60  # the usage page fetches its sums once in that time
# Each view's address, and what it shows when it can be used.
_VIEWS = {
    "the overview": ("", "#services tbody tr"),
    "a service's page": ("service/team-0/model-0?range=3600", "#charts canvas"),
    "the usage page": ("usage", "#sums tbody tr"),
}
# Resolves, after the first frame that has the element, to the time since the navigation began.
_WATCH = """window.usable = new Promise((resolve) => {
    const check = () => document.querySelector("%s")
        ? setTimeout(() => resolve(performance.now() / 1000)) : requestAnimationFrame(check);
    requestAnimationFrame(check);
})"""


def measure(runs: int, scratch: Path) -> Iterator[Figure]:
    if not browser.is_installed():
        raise CannotRun(browser.NEEDS)
    port = free_port()
    command = [sys.executable, "-m", "tests.testbed.pretend_fleet", port, SERVICES, scratch]
    with closing(Running(command, port, {})) as autoscaler, browser.running() as chromium:
        autoscaler.wait_until(lambda: autoscaler.http.get("/ready").is_success, "the autoscaler")
        process = psutil.Process(autoscaler.process.pid)

        def cpu_percent(run_s: float) -> float:
            before_s, began_s = sum(process.cpu_times()[:2]), time.monotonic()
            time.sleep(run_s)
            return 100 * (sum(process.cpu_times()[:2]) - before_s) / (time.monotonic() - began_s)

        def visit(address: str, selector: str) -> tuple[float, float]:
            with browser.open_page(chromium) as page:
                page.add_init_script(_WATCH % selector)
                page.goto(f"{autoscaler.url}/#/{address}")
                usable_s = page.evaluate("window.usable")
                # Two polls more, so that the usage page's next fetch falls inside.
                percent = cpu_percent(USAGE_RUN_S + 4 if address == "usage" else RUN_S)
                assert not page.text_content("#lost"), "the page has lost contact"
            return usable_s, percent

        time.sleep(WARM_UP_S)
        visits = {name: partial(visit, *view) for name, view in _VIEWS.items()}
        samples = interleave(runs, {"no page": lambda: (0, cpu_percent(RUN_S)), **visits})
    idle = [percent for _, percent in samples.pop("no page")]
    yield Figure("the autoscaler with no page open", "% of a core", idle)
    for name, results in samples.items():
        yield Figure(f"{name} is usable after", "s", [usable_s for usable_s, _ in results])
        added = [percent - base for (_, percent), base in zip(results, idle, strict=True)]
        yield Figure("  and costs the autoscaler", "% of a core", added)
