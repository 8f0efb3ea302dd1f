"""The dashboard in a real browser, on a running system."""

import re

import pytest
from playwright.sync_api import expect

from tests.system.synthetic import complete, synthetic_service
from tests.testbed.product import manifest, up, write
from tests.testbed.proxy import proxy_to
from tests.testbed.streams import steady_streams

pytestmark = pytest.mark.heavy
MARKUP = "<img src=x onerror=alert(1)>"
BLUE = 2  # the index of a colour channel
expect.set_options(timeout=120_000)


def has_line(canvas, channel):
    """Returns whether the canvas has a pixel that is mostly of that colour channel."""
    script = """(canvas, channel) => {
        const {data} = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
        return data.some((v, i) => i % 4 == channel && data[i - channel + 3] > 200
            && v > 60 + Math.min(...data.slice(i - channel, i - channel + 3)));
    }"""
    return canvas.evaluate(script, channel)


def test_the_dashboard_shows_pulls_failures_crashes_and_edits_as_they_come(page, tmp_path, bucket):
    busy = synthetic_service(maxReplicas=3, scaleTarget=3)
    odd = manifest("odd", f"/absent/{MARKUP}", model={"args": [f"--model_name={MARKUP}"]})
    bucket.put({"m/config.json": b"{}", "m/model.safetensors": bytes(8 << 20)})
    pulling = manifest("pulling", bucket.uri("m"), timeout=1)
    with proxy_to(bucket.server.port) as slow_s3:
        slow_s3.faults, slow_s3.fault_after_bytes = ["stall"] * 9, 3 << 20
        file = write(tmp_path / "all.yaml", busy, odd, pulling)
        with up(file, env={"AWS_ENDPOINT_URL": f"http://{slow_s3.address}"}) as system:
            assert f"the dashboard at {system.admin_url}" in system.output
            page.goto(system.admin_url)
            attention = page.locator("#attention")
            expect(attention.locator("[data-key='default/odd']")).to_contain_text(MARKUP)
            expect(page.locator("#services")).to_contain_text(f"model {MARKUP}")
            assert page.locator("main img").count() == 0
            assert complete(system, model="pulling").status_code == 504
            expect(attention).to_contain_text("1 ran past the manifest's timeout of 1 s")
            page.click("#attention >> text=default/pulling")
            expect(page.locator("#replicas progress")).to_be_visible()
            expect(page.locator("#replicas")).to_contain_text("of 8 MiB")
            write(file, busy)
            expect(page.locator("main")).to_contain_text("There is no such service")

            page.goto(f"{system.admin_url}/#/service/default/demo")
            timeline = page.locator("#timeline")
            with steady_streams(system.openai, 5, "demo", max_tokens=100):
                expect(page.locator("#decision h2")).to_have_text("Why 2 replicas")
                expect(timeline).to_contain_text("target of 3")
                expect(page.locator(".figures")).to_contain_text("% less than")
                first_token_chart = page.locator("[data-chart='Time to first token'] canvas")
                system.wait_until(lambda: has_line(first_token_chart, BLUE), "the first-token line")
                replica = system.status("demo")["replicas"][0]
                system.replica_process(replica).kill()
                expect(timeline).to_contain_text(f"{replica['id']} crashedit was killed")
            write(file, synthetic_service(minReplicas=3, maxReplicas=2))
            refusal = re.compile(r"An edit is not applied.*all\.yaml:\d+: .*3 is above maxReplicas")
            expect(page.locator("#conditions")).to_contain_text(refusal)
            expect(timeline.locator("[data-kind=edit]")).to_contain_text(refusal)
    expect(page.locator("#lost")).to_contain_text("No contact")
