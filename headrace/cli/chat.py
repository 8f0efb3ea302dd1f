"""Defines `headrace chat`, a streaming chat in the terminal."""

import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from headrace.cli.connect import GATEWAY_PORT, http_client, json_or_none, server_url
from headrace.cli.options import Context, GatewayUrl, examples
from headrace_core.errors import BadInput, HeadraceError
from headrace_core.text import strip_controls
from manifests.names import GATEWAY
from serve.api import sse

if TYPE_CHECKING:
    import httpx

app = Typer()


@app.command(
    rich_help_panel="Services",
    epilog=examples("headrace chat", 'headrace chat "Why is the sky blue?" --model llama'),
)
def chat(
    message: Annotated[str | None, Argument(help="Ask this and exit.")] = None,
    url: GatewayUrl = None,
    context: Context = None,
    model: Annotated[str | None, Option(help="Default: the only one served.")] = None,
    api_key: Annotated[
        str, Option(envvar="HEADRACE_API_KEY", help="For a service with keys.")
    ] = "",
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="The longest answer.")] = None,
) -> None:
    """Chat with a model in the terminal. Ctrl-D ends it."""
    messages = [{"role": "system", "content": system}] if system else []
    with server_url(url, context, GATEWAY, GATEWAY_PORT) as url, http_client(url) as http:
        if api_key:
            http.headers["authorization"] = f"Bearer {api_key}"
        request = {"model": model or _only_model(http), "stream": True, "max_tokens": max_tokens}
        questions = [message] if message else _read_questions()
        for question in questions:
            messages.append({"role": "user", "content": question})
            answer = ""
            for text in _stream_answer(http, request | {"messages": messages}):
                print(strip_controls(text), end="", flush=True)
                answer += text
            print()
            messages.append({"role": "assistant", "content": answer})


def _only_model(http: "httpx.Client") -> str:
    """Returns the name of the one model that is served. Raises `BadInput` for none or several."""
    listing = json_or_none(http.get("/v1/models"))
    if not isinstance(listing, dict) or "data" not in listing:
        raise _api_error(listing, f"{http.base_url} does not serve the OpenAI API")
    names = [str(model["id"]) for model in listing["data"]]
    if not names:
        raise BadInput("nothing is served")
    if len(names) > 1:
        raise BadInput(f"choose with --model: {', '.join(names)}")
    return names[0]


def _read_questions() -> Iterator[str]:
    """Yields each line of standard input that is not blank."""
    while True:
        try:
            line = input("> " if sys.stdin.isatty() else "").strip()
        except EOFError:
            return
        if line:
            yield line


def _stream_answer(http: "httpx.Client", request: dict[str, Any]) -> Iterator[str]:
    """Sends a chat request, and yields the text of the answer as it arrives."""
    # No timeout: the gateway may hold the request through a cold start, and has its own.
    with http.stream("POST", "/v1/chat/completions", json=request, timeout=None) as response:
        if response.is_error:
            response.read()
            raise _api_error(json_or_none(response), f"the server answered {response.status_code}")
        for data in _event_data(response):
            if data == sse.DONE:
                return
            event = json.loads(data)
            if "error" in event:
                raise _api_error(event, "the answer failed")
            for choice in event["choices"]:
                yield choice["delta"].get("content") or ""
    raise HeadraceError("the answer was cut short")


def _event_data(response: "httpx.Response") -> Iterator[bytes]:
    """Yields the data of each server-sent event."""
    reader = sse.EventReader()
    try:
        for chunk in response.iter_bytes():
            yield from sse.event_data(reader.feed(chunk))
        yield from sse.event_data(reader.finish())
    except sse.BrokenStream as error:
        raise HeadraceError(f"the answer was cut short: {error}") from None


def _api_error(body: Any, default: str) -> HeadraceError:
    """Returns an error with the message of an OpenAI error body, or else with `default`."""
    error = body.get("error") if isinstance(body, dict) else None
    if isinstance(error, dict):
        return HeadraceError(error.get("message", default))
    return HeadraceError(default)
