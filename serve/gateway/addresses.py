"""Serves an LLMInferenceService under KServe's path prefixes and under its model header."""

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from manifests.names import MODEL_HEADER, PUBLISHERS, RESERVED_PATH_SEGMENTS
from serve.api.errors import model_not_found
from serve.gateway.router import Router, Service

_MODEL_HEADER = MODEL_HEADER.lower().encode()
_MAX_PREFIX_CHARACTERS = 512


def with_addresses(app: ASGIApp, router: Router) -> ASGIApp:
    """Restates a request to such an address as one to the Host of the service that it names.

    So keys, queues and limits hold alike at every address.
    """

    async def dispatch(scope: Scope, receive: Receive, send: Send) -> None:
        if not router.has_table.is_set():
            await app(scope, receive, send)
            return
        service, path = _by_prefix(router, scope)
        named = next((value for name, value in scope["headers"] if name == _MODEL_HEADER), b"")
        if not service and (model := named.decode("latin-1")).startswith(f"{PUBLISHERS}/"):
            service = router.find_published(model, _digest(router, scope))
            if not service:  # an HTTPRoute let it in for that model, and for no other
                error = model_not_found(model)
                response = Response(error.body(), error.status, media_type="application/json")
                await response(scope, receive, send)
                return
        if service:
            route = service.queue.route
            headers = [header for header in scope["headers"] if header[0] != b"host"]
            scope["headers"] = [*headers, (b"host", f"{route.host}.{route.namespace}".encode())]
            scope["path"] = path
        await app(scope, receive, send)

    return dispatch


def _by_prefix(router: Router, scope: Scope) -> tuple[Service | None, str]:
    """Returns the service that the start of the path names, if any, and the rest of the path."""
    path: str = scope["path"]
    first, _, rest = path[1:].partition("/")
    if first == PUBLISHERS:  # a model's name may have slashes, so the longest one counts
        digest, end = _digest(router, scope), _MAX_PREFIX_CHARACTERS
        while (end := path.rfind("/", 0, end)) > 0:
            if service := router.find_published(path[1:end], digest):
                return service, path[end:]
    elif first not in RESERVED_PATH_SEGMENTS:
        name, _, rest = rest.partition("/")
        service = router.services.get(f"{first}/{name}")
        if service and service.queue.route.publication:
            return service, f"/{rest}"
    return None, path


def _digest(router: Router, scope: Scope) -> str:
    return router.key_digest(Headers(scope=scope))
