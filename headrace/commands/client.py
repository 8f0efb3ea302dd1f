"""`headrace status`, `headrace logs` and `headrace chat`."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from headrace.commands.options import Context, Json
from manifests.errors import BadInput, HeadraceError
from manifests.kube.names import AUTOSCALER, GATEWAY

if TYPE_CHECKING:
    import httpx

_WHERE = "Default: this machine's if `up` is running, and else the cluster's."
_COUNTS = ("ready", "starting", "draining", "desired", "running", "queued")


def status(
    url: Annotated[str | None, Option(help=f"The admin port. {_WHERE}")] = None,
    context: Context = None,
    as_json: Json = False,
) -> None:
    """Show each service's replicas and load, and why it has that many."""
    from rich.table import Table
    from rich.text import Text

    from headrace.locate import located
    from headrace.terminal import out, plain

    with located(url, context, AUTOSCALER, 8081) as url, _connection(url) as http:
        response = http.get("/status")
    if response.status_code == 503:
        raise HeadraceError(f"the autoscaler at {url} is still starting")
    if not isinstance(services := _json(response), list):
        raise HeadraceError(f"{url} is not Headrace's admin port, which is 8081 by default")
    if as_json:
        print(json.dumps(services, indent=2))
        return
    table = Table("SERVICE", *(count.upper() for count in _COUNTS), box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for service in services:
        name = f"{service['namespace']}/{service['name']}".removeprefix("default/")
        table.add_row(Text(name), *(str(service[count]) for count in _COUNTS))
    out.print(table, "")
    for service in services:
        out.print(plain(f"{service['name']}: {service['reason']}"))
        if len(shares := service.get("traffic", [])) > 1:
            split = ", ".join(f"{share['percent']}% to {share['revision']}" for share in shares)
            out.print(plain(f"{service['name']}: {split}"))


def logs(
    service: Annotated[str, Argument(help="NAME or NAMESPACE/NAME. Default: all.")] = "",
    follow: Annotated[bool, Option("--follow", "-f", help="Go on, with new replicas too.")] = False,
    previous: Annotated[bool, Option("--previous", "-p", help="Of replicas that failed.")] = False,
    tail: Annotated[int, Option(min=0, help="How many earlier lines of each.")] = 200,
    url: Annotated[str | None, Option(help=f"The admin port. {_WHERE}")] = None,
    context: Context = None,
) -> None:
    """Show what a service's replicas have written."""
    import asyncio

    from headrace.locate import means_cluster
    from headrace.logs import Asked, show_cluster_logs, show_local_logs

    asked = Asked(service, follow, previous, tail)
    if means_cluster(url, context, 8081):
        asyncio.run(show_cluster_logs(context, asked))
    else:
        with _connection(url or "http://127.0.0.1:8081") as admin:
            asyncio.run(show_local_logs(admin, asked))


def chat(
    message: Annotated[str | None, Argument(help="Ask this and exit.")] = None,
    url: Annotated[str | None, Option(help=f"The gateway. {_WHERE}")] = None,
    context: Context = None,
    model: Annotated[str | None, Option(help="Default: the only one served.")] = None,
    api_key: Annotated[
        str, Option(envvar="HEADRACE_API_KEY", help="For a service with keys.")
    ] = "",
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="The longest answer.")] = None,
) -> None:
    """Chat with a model in the terminal. Ctrl-D ends it."""
    from headrace.locate import located
    from headrace.terminal import plain

    messages = [{"role": "system", "content": system}] if system else []
    with located(url, context, GATEWAY, 8080) as url, _connection(url) as http:
        if api_key:
            http.headers["authorization"] = f"Bearer {api_key}"
        request = {"model": model or _only_model(http), "stream": True, "max_tokens": max_tokens}
        for question in [message] if message else _questions():
            messages.append({"role": "user", "content": question})
            answer = ""
            for text in _stream(http, request | {"messages": messages}):
                print(plain(text), end="", flush=True)
                answer += text
            print()
            messages.append({"role": "assistant", "content": answer})


@contextmanager
def _connection(url: str) -> Iterator["httpx.Client"]:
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


def _json(response: "httpx.Response") -> Any:
    try:
        return response.json()
    except ValueError:
        return None


def _failure(body: Any, fallback: str) -> HeadraceError:
    error = body.get("error") if isinstance(body, dict) else None
    return HeadraceError(error.get("message", fallback) if isinstance(error, dict) else fallback)


def _only_model(http: "httpx.Client") -> str:
    listing = _json(http.get("/v1/models"))
    if not isinstance(listing, dict) or "data" not in listing:
        raise _failure(listing, f"{http.base_url} does not serve the OpenAI API")
    names = [str(model["id"]) for model in listing["data"]]
    if len(names) != 1:
        raise BadInput(f"choose with --model: {', '.join(names)}" if names else "nothing is served")
    return names[0]


def _questions() -> Iterator[str]:
    while True:
        try:
            if line := input("> " if sys.stdin.isatty() else "").strip():
                yield line
        except EOFError:
            return


def _stream(http: "httpx.Client", request: dict[str, Any]) -> Iterator[str]:
    # No timeout: the gateway may hold the request through a cold start, and has its own.
    with http.stream("POST", "/v1/chat/completions", json=request, timeout=None) as response:
        if response.is_error:
            response.read()
            raise _failure(_json(response), f"the server answered {response.status_code}")
        for line in response.iter_lines():
            if line == "data: [DONE]":
                return
            if line.startswith("data: "):
                if "error" in (event := json.loads(line.removeprefix("data: "))):
                    raise _failure(event, "the answer failed")
                yield from (choice["delta"].get("content") or "" for choice in event["choices"])
    raise HeadraceError("the answer was cut short")
