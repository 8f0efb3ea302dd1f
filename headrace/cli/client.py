"""`headrace status`, `headrace logs` and `headrace chat`."""

import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from headrace.cli.options import Context, Json
from headrace.connection import connection, json_of
from headrace_core.errors import BadInput, HeadraceError
from manifests.names import GATEWAY

if TYPE_CHECKING:
    import httpx

_WHERE = "Default: this machine's if `up` is running, and else the cluster's."


def status(
    url: Annotated[str | None, Option(help=f"The admin port. {_WHERE}")] = None,
    context: Context = None,
    as_json: Json = False,
) -> None:
    """Show each service's replicas and load, and why it has that many."""
    from headrace.status import show_status

    show_status(url, context, as_json)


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
        with connection(url or "http://127.0.0.1:8081") as admin:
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
    from headrace_core.text import strip_controls

    messages = [{"role": "system", "content": system}] if system else []
    with located(url, context, GATEWAY, 8080) as url, connection(url) as http:
        if api_key:
            http.headers["authorization"] = f"Bearer {api_key}"
        request = {"model": model or _only_model(http), "stream": True, "max_tokens": max_tokens}
        for question in [message] if message else _questions():
            messages.append({"role": "user", "content": question})
            answer = ""
            for text in _stream(http, request | {"messages": messages}):
                print(strip_controls(text), end="", flush=True)
                answer += text
            print()
            messages.append({"role": "assistant", "content": answer})


def _failure(body: Any, fallback: str) -> HeadraceError:
    error = body.get("error") if isinstance(body, dict) else None
    return HeadraceError(error.get("message", fallback) if isinstance(error, dict) else fallback)


def _only_model(http: "httpx.Client") -> str:
    listing = json_of(http.get("/v1/models"))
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
            raise _failure(json_of(response), f"the server answered {response.status_code}")
        for line in response.iter_lines():
            if line == "data: [DONE]":
                return
            if line.startswith("data: "):
                if "error" in (event := json.loads(line.removeprefix("data: "))):
                    raise _failure(event, "the answer failed")
                yield from (choice["delta"].get("content") or "" for choice in event["choices"])
    raise HeadraceError("the answer was cut short")
