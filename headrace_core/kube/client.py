"""Provides the client of the Kubernetes API. Objects are plain dictionaries.

This is the only module that imports the `kubernetes` library, for its credentials and connections.
"""

import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp
import orjson
import yaml
from kubernetes.aio import client, config

from headrace_core.errors import BadInput, HeadraceError
from headrace_core.kube.objects import Object

FIELD_MANAGER = "headrace"
_POD_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")
_TIMEOUT = aiohttp.ClientTimeout(total=30, sock_connect=3)
_PAGE_SIZE = 500  # as in client-go; each page has the whole timeout, and is parsed on its own
_LIST_ATTEMPTS = 3
_WATCH_S = 240
_WATCH_TIMEOUT = aiohttp.ClientTimeout(total=_WATCH_S + 15, sock_connect=3)


class KubeError(HeadraceError):
    """A request to the API server failed. `status` is its HTTP status, or 0 without an answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """Whether the same object would be refused again."""
        # A field of the wrong type makes server-side apply answer 500.
        return self.status in (400, 403, 422) or "typed patch" in str(self)


@contextmanager
def ignore_status(status: int) -> Iterator[None]:
    """Suppresses a `KubeError` with this HTTP status."""
    try:
        yield
    except KubeError as error:
        if error.status != status:
            raise


class Resource(NamedTuple):
    """An API resource, such as `apps/v1` `deployments`, which builds the paths of its objects."""

    api_version: str
    plural: str

    @property
    def root(self) -> str:
        is_core_group = "/" not in self.api_version
        return f"/api/{self.api_version}" if is_core_group else f"/apis/{self.api_version}"

    def path(self, namespace: str | None = None, name: str = "") -> str:
        scope = f"/namespaces/{namespace}" if namespace else ""
        return f"{self.root}{scope}/{self.plural}/{name}".rstrip("/")

    def path_of(self, item: Object) -> str:
        return self.path(item["metadata"].get("namespace"), item["metadata"]["name"])


PODS = Resource("v1", "pods")
NODES = Resource("v1", "nodes")
EVENTS = Resource("v1", "events")
SERVICES = Resource("v1", "services")
SECRETS = Resource("v1", "secrets")
CONFIG_MAPS = Resource("v1", "configmaps")
PRIORITY_CLASSES = Resource("scheduling.k8s.io/v1", "priorityclasses")
DEPLOYMENTS = Resource("apps/v1", "deployments")
CRDS = Resource("apiextensions.k8s.io/v1", "customresourcedefinitions")


class Listing(NamedTuple):
    """All objects of a list, as they were at one resourceVersion."""

    items: list[Object]
    resource_version: str


_RefreshCredentials = Callable[[], Awaitable[None]]


class KubeClient:
    """Sends requests to one cluster, and raises `KubeError` for any failure. See `connect`."""

    def __init__(
        self,
        library: Any,
        namespace: str,
        context: str,
        refresh_credentials: _RefreshCredentials | None,
    ) -> None:
        self._library, self._refresh_credentials = library, refresh_credentials
        self.namespace, self.context = namespace, context  # as the kubeconfig has them

    async def request(
        self, method: str, path: str, body: Any = None, media: str = "json", **query: str
    ) -> Object:
        async with self._open(method, path, body, media, query, _TIMEOUT) as response:
            result: Object = orjson.loads(await response.read())
            return result

    async def get(self, path: str) -> Object | None:
        """Returns an object, or None if it does not exist."""
        with ignore_status(404):
            return await self.request("GET", path)
        return None

    async def list_all(
        self, path: str, keep: Callable[[Object], Object | None] = lambda o: o, /, **selectors: str
    ) -> Listing:
        """Lists objects page by page. `keep` returns what to hold of each, or None for nothing.

        A continue token expires within minutes, and the list then starts again, since pages of two
        resourceVersions could miss a deletion. None is asked for: with 0, the limit is ignored.
        """
        items: list[Object] = []
        position: dict[str, str] = {}
        attempts = 1
        while True:
            query = selectors | position | {"limit": str(_PAGE_SIZE)}
            try:
                page = await self.request("GET", path, None, "json", **query)
            except KubeError as error:
                if error.status != HTTPStatus.GONE or not position or attempts == _LIST_ATTEMPTS:
                    raise
                items, position, attempts = [], {}, attempts + 1
                continue
            items += filter(None, map(keep, page["items"] or ()))
            # With a selector, a page may be short or empty and yet not be the last.
            if not (token := page["metadata"].get("continue")):
                return Listing(items, page["metadata"].get("resourceVersion", ""))
            position = {"continue": token}

    async def delete(self, path: str) -> None:
        with ignore_status(404):
            await self.request("DELETE", path, propagationPolicy="Background")

    async def apply(self, path: str, body: Object, manager: str = FIELD_MANAGER) -> Object:
        """Does a server-side apply, which takes over the fields that others manage."""
        options = {"fieldManager": manager, "force": "true"}
        return await self.request("PATCH", path, body, "apply-patch+yaml", **options)

    async def patch(self, path: str, change: Object | list[Object]) -> Object:
        """Sends a list as a JSON Patch, and a dictionary as a merge patch."""
        media = "json-patch+json" if isinstance(change, list) else "merge-patch+json"
        return await self.request("PATCH", path, change, media, fieldManager=FIELD_MANAGER)

    async def watch(self, path: str, **query: str) -> AsyncIterator[Object]:
        """Yields watch events until the server ends the watch, after a few minutes."""
        query |= {"watch": "true", "allowWatchBookmarks": "true", "timeoutSeconds": str(_WATCH_S)}
        async with self._open("GET", path, None, "json", query, _WATCH_TIMEOUT) as response:
            async for line in response.content:
                event = orjson.loads(line)
                if event["type"] == "ERROR":
                    status = event["object"]
                    raise KubeError(status.get("code", 0), status.get("message", ""))
                yield event

    async def lines(self, path: str, **query: str) -> AsyncIterator[bytes]:
        """Yields the lines of a stream, such as a pod's log, for as long as it lasts."""
        no_timeout = aiohttp.ClientTimeout()
        async with self._open("GET", path, None, "json", query, no_timeout) as response:
            unfinished = b""
            async for data in response.content.iter_any():  # a log's lines may be of any length
                *lines, unfinished = (unfinished + data).split(b"\n")
                for line in lines:
                    yield line
            if unfinished:
                yield unfinished

    @asynccontextmanager
    async def websocket(self, path: str, **query: str) -> AsyncIterator[Any]:
        """Opens a WebSocket. An earlier request must have opened the library's session."""
        url, headers = await self._url_and_headers("GET", path, query)
        session, settings = self._library.rest_client.pool_manager, self._library.configuration
        async with session.ws_connect(
            url,
            headers=headers,
            protocols=["v4.channel.k8s.io"],
            proxy=settings.proxy,
            server_hostname=settings.tls_server_name,
        ) as socket:
            yield socket

    async def _url_and_headers(
        self, method: str, path: str, query: dict[str, str]
    ) -> tuple[str, Any]:
        _, url, headers, _, _ = await self._library.param_serialize(
            method, path, query_params=list(query.items()), auth_settings=["BearerToken"]
        )
        return url, headers

    @asynccontextmanager
    async def _open(
        self,
        method: str,
        path: str,
        body: Any,
        media: str,
        query: dict[str, str],
        timeout: aiohttp.ClientTimeout,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        async def send() -> Any:
            url, headers = await self._url_and_headers(method, path, query)
            headers["Content-Type"] = f"application/{media}"
            rest_client = self._library.rest_client
            return await rest_client.request(method, url, headers, body, None, timeout)

        try:
            sent = await send()
            # A cloud's token lasts minutes, a job days, and the library asks for one only once.
            if sent.response.status == 401 and self._refresh_credentials:
                sent.response.release()
                await self._refresh_credentials()
                sent = await send()
            async with sent.response as response:
                if not response.ok:
                    raise KubeError(response.status, _error_message(await response.read()))
                yield response
        except (aiohttp.ClientError, OSError, orjson.JSONDecodeError) as error:
            host, cause = self._library.configuration.host, str(error) or "timed out"
            raise KubeError(0, f"the cluster at {host} did not answer: {cause}") from None


def _error_message(body: bytes) -> str:
    try:
        return str(orjson.loads(body)["message"])
    except (ValueError, LookupError, TypeError):
        return body[:300].decode(errors="replace")


def _kubeconfig_path() -> str:
    return os.environ.get("KUBECONFIG") or str(Path.home() / ".kube" / "config")


def has_kubeconfig() -> bool:
    return any(Path(file).is_file() for file in _kubeconfig_path().split(os.pathsep))


@asynccontextmanager
async def connect(context: str | None, streams: bool = False) -> AsyncIterator[KubeClient]:
    """Connects with the kubeconfig if there is one, as kubectl does, or else as the pod's account.

    `streams` lifts the limit on connections, for a caller that follows the logs of many pods.
    """
    settings = client.Configuration()
    if streams:
        settings.connection_pool_maxsize = 0
    namespace, refresh_credentials = "default", None

    async def reload_kubeconfig() -> None:
        with suppress(config.ConfigException):  # the 401 that follows says enough
            await config.load_kube_config(_kubeconfig_path(), context, settings)

    try:
        if has_kubeconfig():
            loader = await config.load_kube_config(_kubeconfig_path(), context, settings)
            context, refresh_credentials = loader.current_context["name"], reload_kubeconfig
            namespace = loader.current_context["context"].get("namespace") or namespace
        elif "KUBERNETES_SERVICE_HOST" in os.environ:
            config.load_incluster_config(settings)
            if _POD_NAMESPACE_FILE.exists():
                namespace = _POD_NAMESPACE_FILE.read_text()
        else:
            raise BadInput(f"no cluster is configured: {_kubeconfig_path()} is not a kubeconfig")
    except config.ConfigException as error:
        raise BadInput(f"the kubeconfig cannot be used: {error}") from None
    except (yaml.YAMLError, TypeError, ValueError, LookupError, AttributeError):
        # The library checks nothing of the file's form. Its errors could quote a token.
        raise BadInput(f"{_kubeconfig_path()} is empty, or is not a valid kubeconfig") from None
    except OSError as error:
        raise BadInput(f"the kubeconfig cannot be read: {error}") from None
    # With `trust_env`, aiohttp uses a thread for every request, so it is set only behind a proxy.
    host = urlsplit(settings.host)
    proxied = host.scheme in getproxies() and not proxy_bypass(host.hostname or "")
    settings.client_session_kwargs = {"trust_env": proxied}
    try:
        library = client.ApiClient(settings)
    except OSError as error:
        raise BadInput(f"the kubeconfig's certificates cannot be used: {error}") from None
    async with library:
        yield KubeClient(library, namespace, context or "this cluster", refresh_credentials)
