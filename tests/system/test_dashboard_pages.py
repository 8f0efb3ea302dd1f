"""The dashboard in a real browser, on an autoscaler whose fleet is large, broken or changing."""

import json
import re
import time
from collections import Counter
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from autoscaler.fleets.interface import Crash, RefusedEdit
from autoscaler.revisions import RolloutHistory, TrafficSplit
from manifests.spec import LatencyObjective, Scaling
from tests.testbed.pretend_fleet import Load, PretendFleet, large_fleet
from tests.testbed.product import headrace

pytestmark = pytest.mark.heavy
expect.set_options(timeout=120_000)
MARKUP = "<img src=x onerror=alert(1)>"
# Returns the visible texts whose contrast with their background is under WCAG's AA.
LOW_CONTRAST = """() => {
    const pen = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
    const luminance = (...layers) => {
        for (const layer of layers) {
            pen.fillStyle = layer;
            pen.fillRect(0, 0, 1, 1);
        }
        const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((value) => value / 255)
            .map((c) => c <= 0.04045 ? c / 12.92 : ((c + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = (node) =>
        node ? [...behind(node.parentElement), getComputedStyle(node).backgroundColor] : ["white"];
    return [...document.body.querySelectorAll("*")].filter((node) => {
        const hasText = [...node.childNodes].some((child) => child.data?.trim());
        if (!hasText || !node.checkVisibility()) return false;
        const layers = behind(node);
        const ratio = luminance(...layers) / luminance(...layers, getComputedStyle(node).color);
        return Math.max(ratio, 1 / ratio) < 4.5;
    }).map((node) => node.textContent);
}"""
# Returns how far the page scrolls sideways, and the elements that reach past its edge.
OVERFLOW = """() => [
    document.documentElement.scrollWidth - innerWidth,
    [...document.querySelectorAll("header *, main *")]
        .filter((node) => node.getBoundingClientRect().right > innerWidth + 1)
        .map((node) => node.outerHTML.slice(0, 80)),
]"""


def put_canary(fleet, key, stable_replicas):
    fleet.put(key, stable_replicas, scaling=Scaling(stable_replicas, 3))
    state = fleet.states[key]
    canary = [fleet.replica(state.service, "bbbb")] if stable_replicas else []
    stable = [replace(replica, revision="aaaa") for replica in state.replicas]
    split = TrafficSplit("bbbb", RolloutHistory("aaaa", "bbbb"), percent=20)
    fleet.change(key, replicas=(*stable, *canary), traffic_split=split)


@pytest.fixture(scope="module")
def thirty(tmp_path_factory):
    """Serves thirty services on 16 GPUs, of which the last to be created are in trouble."""
    fleet = PretendFleet(tmp_path_factory.mktemp("usage"))
    for number in range(20):
        fleet.put(f"idle/model-{number}", replicas=0)
    fleet.put("idle/stopped", replicas=0)
    fleet.change(
        "idle/stopped", service=replace(fleet.states["idle/stopped"].service, stopped=True)
    )
    fleet.put("web/kept", gpus=2, scaling=Scaling(0, 1, scale_to_zero_delay_s=3600))
    fleet.put("web/queues", gpus=4, load=Load(running=8, waiting=40))
    scaling = Scaling(2, 2, objective=LatencyObjective(ttft_s=0.5, tpot_s=0.05))
    fleet.put("web/chat", 2, gpus=2, load=Load(running=5), scaling=scaling)
    put_canary(fleet, "web/canary", stable_replicas=2)
    put_canary(fleet, "web/canary-at-zero", stable_replicas=0)
    fleet.put("web/edited", refused_edit=RefusedEdit(f"{MARKUP} is no number", "a.yaml", 12))
    fleet.put("lab/large", 0, gpus=8, scaling=Scaling(0, 1), load=Load(waiting=1), size=1)
    fleet.put("lab/times-out", gpus=1, load=Load(running=3, status=504))
    crash = Crash(time.time(), "broken-1", "", MARKUP + "x" * 200)
    problem = f"a replica failed to start: {crash.cause}"
    fleet.put("lab/broken", 0, scaling=Scaling(1, 1), problem=problem, crashes=(crash,))
    fleet.refused_manifests = [RefusedEdit("this is not YAML", f"{MARKUP}.yaml", 3)]
    for days_ago in (0, 1, 20):
        rows = {
            ("web", "chat", "search"): [10 + days_ago, 1_000_001, 500, 20_000],
            ("web", "queues", "search"): [7, 3000, 0, 40 * days_ago],
            ("lab", "large", MARKUP): [1, 2, 1, 4],
            ("lab", "large", ""): [5, 60, 0, 70],
        }
        fleet.store_usage(days_ago, rows, {"web/retired": 5400.0})
    with fleet.serving():
        yield fleet


def visit(page, fleet, address=""):
    page.goto(f"{fleet.url}/#/{address}")
    expect(page.locator("h1")).to_be_visible()


def names(page):
    return page.locator("#services tbody .name")


def cells(page, panel):
    script = "rows => rows.map((row) => [...row.cells].map((cell) => cell.textContent))"
    return page.locator(f"#{panel} tbody tr").evaluate_all(script)


def test_the_first_screen_says_what_is_wrong_and_why_and_where_the_gpus_are(page, thirty):
    visit(page, thirty)
    expect(page.locator("h1")).to_have_text("5 of 30 services need attention")
    expected = [
        "lab/broken.*Failing.*No replica can run.*failed to start: <img",
        "lab/large.*Failing.*needs 8 GPUs.*held by web/",
        "lab/times-out.*Failing.*ran past the manifest's timeout of 300 s",
        "web/edited.*Degraded.*not applied.*a.yaml:12: <img.* is no number",
        "web/queues.*Degraded.*40 of them now, and maxReplicas allows no more than 1",
        "Not running.*yaml:3: this is not YAML",
    ]
    items = page.locator("#attention li")
    expect(items).to_have_text([re.compile(pattern) for pattern in expected])
    expect(items.last).to_be_in_viewport(ratio=1)

    expect(page.locator(".headline")).to_contain_text("16 GPUs: 9 needed, 2 only kept, 5 free.")
    expect(page.locator("#pool [data-use=kept]")).to_have_text("web/kept2 only kept")
    expect(page.locator("#pool .waiting li")).to_have_text(re.compile("lab/large.*needs 8 GPUs"))
    expect(page.locator("#pool .node").last).to_be_in_viewport(ratio=1)
    states = Counter(page.locator("#services .state").all_text_contents())
    assert states == {"Failing": 3, "Degraded": 2, "Serving": 3, "Asleep": 21, "Stopped": 1}


def test_the_keyboard_sorts_and_filters_and_the_address_gives_the_same_view(page, thirty):
    visit(page, thirty)
    page.keyboard.press("/")
    page.keyboard.type("web/")
    expect(names(page)).to_have_count(6)
    for _ in range(30):
        if page.evaluate("document.activeElement.textContent") == "GPUs":
            break
        page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    by_gpus = [
        "web/chat",
        "web/queues",
        "web/kept",
        "web/canary",
        "web/canary-at-zero",
        "web/edited",
    ]
    expect(names(page)).to_have_text(by_gpus)
    page.keyboard.press("Enter")
    expect(names(page)).to_have_text(by_gpus[::-1])
    page.select_option("[name=state]", "serving")

    page.reload()
    assert page.url.endswith("#/?q=web%2F&sort=-gpus&state=serving")
    expect(names(page)).to_have_text(["web/canary", "web/kept", "web/chat"])
    expect(page.locator("[name=q]")).to_have_value("web/")
    expect(page.locator("[name=state]")).to_have_value("serving")
    names(page).last.press("Enter")
    expect(page.locator("h1")).to_have_text("web/chat")
    page.go_back()
    expect(names(page)).to_have_count(3)

    visit(page, thirty, "?sort=constructor&page=-1&state=__proto__&q=%zz")
    expect(page.locator("#services")).to_contain_text("No service matches")
    visit(page, thirty, "service/web/nothing")
    expect(page.locator("main")).to_contain_text("There is no such service")


def test_a_services_page_has_times_units_terms_starts_and_labelled_revisions(page, thirty):
    visit(page, thirty, "service/web/chat")
    titles = ["Load, requests at once", "Replicas", "Queue, requests", "Time to first token"]
    titles += ["Time for each later token", "Errors, requests a second"]
    expect(page.locator("#charts h3")).to_have_text(titles)
    latency = page.locator("[data-chart='Time to first token']")
    expect(latency).to_contain_text("p95 250 msobjective 500 ms")
    latency.locator(".u-over").hover()
    expect(page.locator("#charts time")).to_have_text([re.compile(r"\d\d:\d\d:\d\d")] * 6)
    page.mouse.move(0, 0)
    expect(page.locator("#charts time")).to_have_count(0)
    page.locator("#charts").press("End")
    expect(page.locator("#charts time")).to_have_count(6)
    expect(page.locator("#decision")).to_contain_text("Needed21 wanted, and this is the minimum")
    assert cells(page, "replicas")[0][-1] == "image 9 spull 21 sload 14 swarm-up 6 sin all 50 s"

    for name, ready in (("canary", ("2", "1")), ("canary-at-zero", ("0", "0"))):
        visit(page, thirty, f"service/web/{name}")
        expect(page.locator("h1")).to_have_text(f"web/{name}")
        revisions = [row[:3] for row in cells(page, "revisions")]
        assert revisions == [["stable aaaa", "80%", ready[0]], ["canary bbbb", "20%", ready[1]]]
    visit(page, thirty, "service/lab/broken")
    expect(page.locator("#timeline [data-kind=crash]")).to_contain_text("broken-1 crashed")
    expect(page.locator(".figures")).not_to_contain_text("less than")


def test_the_usage_page_agrees_with_the_command(page, thirty):
    def sums(rows, name_of):
        counts = ("requests", "prompt_tokens", "cached_tokens", "completion_tokens")
        groups = {name_of(row): [r for r in rows if name_of(r) == name_of(row)] for row in rows}
        return {n: [f"{sum(r[c] for r in some):,}" for c in counts] for n, some in groups.items()}

    def shown(address, title):
        visit(page, thirty, f"usage?{address}")
        expect(page.locator("#sums h2")).to_have_text(title)
        return {row[0]: row[2:6] for row in cells(page, "sums") if row[2] != "0"}

    rows = json.loads(headrace("usage", "--url", thirty.url, "--by-day", "--json").stdout)
    by_team = sums(rows, lambda row: f"{row['namespace']}/{row['key'] or '(no key)'}")
    assert shown("since=90d", "By team") == by_team and len(by_team) == 3
    by_model = sums(rows, lambda row: f"{row['namespace']}/{row['service']}")
    assert shown("since=90d&by=model", "By model") == by_model
    assert ["web/retired", "4.500"] in [[row[0], row[-1]] for row in cells(page, "sums")]
    last_week = [row for row in rows if row["day"] > rows[0]["day"] and row["key"] == "search"]
    assert shown("by=day&team=web/search", "By day") == sums(last_week, lambda row: row["day"])


@pytest.mark.parametrize(("scheme", "width"), [("light", 1400), ("dark", 390)])
def test_every_view_has_contrast_fits_its_width_and_keeps_text_as_text(page, thirty, scheme, width):
    page.emulate_media(color_scheme=scheme)
    page.set_viewport_size({"width": width, "height": 900})
    views = {
        "": "#attention",
        "gpus": "h1:text-is('GPUs')",
        "service/web/canary": "#replicas table",
        "service/lab/broken": "#conditions",
        "usage?since=30d": "#days",
    }
    for address, selector in views.items():
        visit(page, thirty, address)
        expect(page.locator(selector)).to_be_visible()
        assert page.evaluate(LOW_CONTRAST) == []
        assert page.evaluate(OVERFLOW) == [0, []]
        expect(page.locator("main img")).to_have_count(0)
    expect(page.locator("#sums")).to_contain_text(MARKUP)

    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    before = background()
    page.click("#theme")
    page.reload()
    assert background() != before


def test_the_page_follows_a_changing_fleet_and_recovers_from_lost_contact(page, tmp_path):
    fleet = PretendFleet(tmp_path)
    page.set_viewport_size({"width": 1400, "height": 500})
    with fleet.serving():
        visit(page, fleet)
        expect(page.locator("h1")).to_have_text("There are no services")
        fleet.put("n/a", load=Load(running=7))
        for number in range(20):
            fleet.put(f"n/m{number}")
        expect(page.locator("h1")).to_have_text("All 21 services are well")
        fleet.gateway_answers = False
        expect(page.locator("h1")).to_have_text("No gateway answers")
        fleet.gateway_answers = True
        expect(page.locator("h1")).to_have_text("All 21 services are well")
        names(page).last.focus()
        fleet.change("n/m19", problem="the image cannot be pulled")
        fleet.remove("n/m0")
        expect(page.locator("h1")).to_have_text("1 of 20 services needs attention")
        expect(names(page).first).to_have_text("n/m19")
        expect(names(page).first).to_be_focused()
        names(page).last.scroll_into_view_if_needed()

    notice = page.locator("#lost")
    expect(notice).to_have_text(re.compile(r"No contact.*shown is from \d\d:\d\d:\d\d"))
    expect(notice).to_be_in_viewport()
    assert page.evaluate("scrollY") > 0 and page.evaluate(LOW_CONTRAST) == []
    prefix = "(badge) => getComputedStyle(badge, '::before').content"
    assert page.locator("#services .state").last.evaluate(prefix) == '"Last seen: "'

    with fleet.serving():
        expect(notice).to_be_empty()
        visit(page, fleet, "service/n/a")
        load = page.locator("[data-chart=Load]")
        expect(load).to_contain_text("requests at onceload 7target 16")
        service = replace(fleet.states["n/a"].service, scaling=Scaling(metric="rps", target=10))
        fleet.change("n/a", service=service)
        expect(load).to_contain_text("requests a secondload 7target 10")
        expect(page.locator("#timeline")).to_contain_text("scaleMetric: concurrency → rps")
        page.locator("#charts").press("Home")
        expect(load).to_contain_text("target \N{EN DASH}")  # it was in the other unit

        fleet.store_usage(1, {}, {}).write_text("damaged")
        visit(page, fleet, "usage")
        expect(page.locator("#failure")).to_contain_text("restore or delete")


@pytest.mark.slow
def test_a_thousand_services_are_paged_with_the_troubled_first(page, tmp_path):
    with large_fleet(tmp_path, 1000).serving() as fleet:
        visit(page, fleet)
        expect(page.locator("h1")).to_have_text("25 of 1,000 services need attention")
        assert len(cells(page, "services")) == 100
        page.click("#attention >> text=All 25")
        expect(names(page)).to_have_count(25)
        visit(page, fleet, "?sort=name&page=9")
        page.click("text=Next")
        expect(names(page).last).to_have_text("team-19/model-999")
        page.fill("[name=q]", "model-777")
        expect(names(page)).to_have_text(["team-17/model-777"])
        page.click("text=All, on 126 nodes")
        expect(page.locator(".node")).to_have_count(100)
