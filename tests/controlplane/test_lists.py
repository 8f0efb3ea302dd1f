"""Lists that are longer than a page, on a real API server."""

import asyncio

import pytest

from headrace_core.kube.client import CONFIG_MAPS, connect
from headrace_core.kube.informer import Informer
from tests.testbed import controlplane

pytestmark = pytest.mark.heavy


async def test_an_informer_misses_no_change_that_is_made_between_its_pages(tmp_path, monkeypatch):
    path, pages, changed = CONFIG_MAPS.path("default"), [], asyncio.Event()

    async def create(name):
        await api.request("POST", path, {"metadata": {"name": name, "labels": {"listed": "yes"}}})

    async def change_after_the_first_page(*args, **query):
        page = await request(*args, **query)
        pages.append(len(page["items"]))
        if len(pages) == 1:
            for name in ("m0000", "m1099"):
                await api.delete(f"{path}/{name}")
            await create("a-last")
        return page

    with controlplane.running(tmp_path) as cluster:
        monkeypatch.setenv("KUBECONFIG", cluster.env["KUBECONFIG"])
        async with connect(None) as api, connect(None) as listing_api, asyncio.timeout(300):
            names = [f"m{number:04}" for number in range(1100)]
            for name in names:
                await create(name)
            request, listing_api.request = listing_api.request, change_after_the_first_page
            informer = Informer(
                listing_api,
                CONFIG_MAPS,
                lambda item: item["metadata"]["name"],
                lambda key: key == "a-last" and changed.set(),
                "default",
                labelSelector="listed=yes",
            )
            task = asyncio.create_task(informer.run())
            await changed.wait()
            task.cancel()
    assert pages == [500, 500, 100]
    assert informer.groups.keys() == {"a-last", *names[1:-1]}
