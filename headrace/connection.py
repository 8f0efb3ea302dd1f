"""The command line's connection to a gateway or an autoscaler."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from headrace_core.errors import BadInput, HeadraceError

if TYPE_CHECKING:
    import httpx


@contextmanager
def connection(url: str) -> Iterator["httpx.Client"]:
    # httpx does without its own command line, which takes longer to import than the rest of it.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    import httpx

    try:
        url = url.rstrip("/").removesuffix("/v1")
        base = httpx.URL(url if "://" in url else f"http://{url}")
        remote = base.host not in ("127.0.0.1", "localhost", "::1")  # else a proxy is no use
        tls = base.scheme != "http"  # else reading the root certificates is time lost
        with httpx.Client(base_url=base, trust_env=remote, verify=tls) as http:
            yield http
    except (httpx.InvalidURL, httpx.UnsupportedProtocol):
        raise BadInput(f"{url!r} is not an http:// or https:// address") from None
    except httpx.HTTPError as error:
        raise HeadraceError(f"no answer from {url} ({error}); is `headrace up` running?") from None


def json_of(response: "httpx.Response") -> Any:
    try:
        return response.json()
    except ValueError:
        return None
