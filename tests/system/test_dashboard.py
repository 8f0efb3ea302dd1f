"""The dashboard in a real browser, on a running system."""

import pytest
from playwright.sync_api import expect

from tests.system.synthetic import synthetic_service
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


def test_the_dashboard_shows_services_live_and_escapes_their_text(page, tmp_path, bucket):
    busy = synthetic_service(maxReplicas=3, scaleTarget=3)
    odd = manifest("odd", f"/absent/{MARKUP}", model={"args": [f"--model_name={MARKUP}"]})
    bucket.put({"m/config.json": b"{}", "m/model.safetensors": bytes(8 << 20)})
    pulling = manifest("pulling", bucket.uri("m"))
    with proxy_to(bucket.server.port) as slow_s3:
        slow_s3.faults, slow_s3.fault_after_bytes = ["stall"] * 9, 3 << 20
        file = write(tmp_path / "all.yaml", busy, odd, pulling)
        with up(file, env={"AWS_ENDPOINT_URL": f"http://{slow_s3.address}"}) as system:
            assert f"the dashboard at {system.admin_url}" in system.output
            page.goto(system.admin_url)
            cards = {
                name: page.locator(f'[data-service="default/{name}"]')
                for name in ("demo", "odd", "pulling")
            }
            expect(cards["pulling"].locator("progress")).to_be_visible()
            expect(cards["pulling"].locator(".replicas")).to_contain_text("of 8 MiB")
            expect(cards["odd"].locator(".problem")).to_contain_text(MARKUP)
            expect(cards["odd"].locator(".terms")).to_contain_text(MARKUP)
            assert page.locator("main img").count() == 0
            write(file, busy)
            expect(cards["odd"]).to_have_count(0)

            card = cards["demo"]
            with steady_streams(system.openai, 5, "demo", max_tokens=100):
                expect(card.locator("[data-figure=ready]")).to_have_text("2")
                expect(card.locator(".decisions")).to_contain_text("target of 3")
                expect(card.locator("[data-note=first]")).to_contain_text("95% within")
                expect(card.locator("[data-note=hours]")).to_contain_text("% less than")
                first_token_chart = card.locator("canvas").nth(3)
                system.wait_until(lambda: has_line(first_token_chart, BLUE), "the first-token line")

            def background():
                return page.evaluate("getComputedStyle(document.body).backgroundColor")

            light = background()
            page.emulate_media(color_scheme="dark")
            assert background() != light
            page.click("#theme")
            assert background() == light
    expect(page.locator("#link")).to_contain_text("No answer")
