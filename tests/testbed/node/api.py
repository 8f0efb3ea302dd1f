"""The node's Kubernetes client. It shares no code with the product's, which is under test."""

import asyncio
import json
import ssl

import aiohttp

_RETRY_S = 0.2
_TIMEOUT = aiohttp.ClientTimeout(total=30)


class ApiServer:
    """Tries again for as long as the API server is away, as a kubelet does."""

    def __init__(self, session, kubeconfig):
        cluster = kubeconfig["clusters"][0]["cluster"]
        self.url, self.ca_file = cluster["server"], cluster["certificate-authority"]
        self._session = session
        self._tls = ssl.create_default_context(cafile=self.ca_file)
        self._headers = {"authorization": f"Bearer {kubeconfig['users'][0]['user']['token']}"}

    async def request(self, method, path, body=None):
        """Returns the answer, or None if the object does not exist or has been replaced."""
        media = "application/merge-patch+json" if method == "PATCH" else "application/json"
        options = {"headers": self._headers | {"content-type": media}, "timeout": _TIMEOUT}
        while True:
            try:
                async with self._session.request(
                    method, self.url + path, json=body, ssl=self._tls, **options
                ) as response:
                    if response.status in (404, 409):
                        return None
                    if response.ok:
                        return await response.json()
                    print(method, path, response.status, await response.text(), flush=True)
            except (aiohttp.ClientError, TimeoutError):
                pass
            await asyncio.sleep(_RETRY_S)

    async def follow(self, resource):
        """Yields all objects of a core resource by their uid, at first and after each change."""
        while True:
            listing = await self.request("GET", f"/api/v1/{resource}")
            objects = {item["metadata"]["uid"]: item for item in listing["items"]}
            yield objects
            async for event in self._watch(resource, listing["metadata"]["resourceVersion"]):
                uid = event["object"]["metadata"]["uid"]
                if event["type"] == "DELETED":
                    del objects[uid]
                else:
                    objects[uid] = event["object"]
                yield objects

    async def _watch(self, resource, version):
        url = f"{self.url}/api/v1/{resource}?watch=true&resourceVersion={version}"
        try:
            async with self._session.get(
                url, headers=self._headers, ssl=self._tls, raise_for_status=True
            ) as response:
                async for line in response.content:
                    if (event := json.loads(line))["type"] == "ERROR":
                        return
                    yield event
        except (aiohttp.ClientError, TimeoutError):
            await asyncio.sleep(_RETRY_S)
