"""Checks a request's limits, rewrites its body and gives it a priority, before it joins the queue.

A request that is rejected here does not count towards autoscaling.
"""

import hmac
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

from pydantic import PositiveInt, TypeAdapter, ValidationError

from serve.api.apis.responses import STORED_RESPONSE_PATH
from serve.api.errors import ApiError
from serve.api.form_body import FormBody
from serve.api.json_body import MAX_DECODED_BYTES, JsonBody
from serve.api.paths import RESPONSES
from serve.api.prompts import MAX_CHOICES, count_prompts, too_many_choices
from serve.api.request_context import RequestContext
from serve.gateway import stored_responses
from serve.gateway.fair_queue import PRIORITY_ORDER, QueuedRequest
from serve.gateway.meter import Meter
from serve.protocol import DELIVERED_FIELD, ApiKey, Route

PRIORITY_HEADER = "x-headrace-priority"
MAX_N = 128  # the same as OpenAI's limit
# The first two name hosts that vLLM then connects to, and the third turns the operator's off.
_OPERATOR_FIELDS = ("kv_transfer_params", "ec_transfer_params", "watermarking", DELIVERED_FIELD)
_EXTRA_ARGS = "vllm_xargs"  # vLLM's connectors read the same fields from here
_FLAG, _COUNT = TypeAdapter(bool), TypeAdapter(PositiveInt)
_T = TypeVar("_T")


class Admitted(NamedTuple):
    """What the gateway keeps of a request besides its body."""

    request: QueuedRequest
    key: ApiKey
    meter: Meter
    wants_token_ids: bool = False
    needs_response_id: bool = False  # each attempt gives it one; see stored_responses.py


async def admit(ctx: RequestContext, model: str | None, route: Route, key: ApiKey) -> Admitted:
    """Checks a request, and rewrites its body to what replicas must get. Raises `ApiError`."""
    request = QueuedRequest(0, caller=key.digest, priority=_priority(key, ctx.headers))
    edits = {"model": route.name_on_replicas(model)}
    if stored := STORED_RESPONSE_PATH.fullmatch(ctx.path):
        request.only_on = stored_responses.replica_of(stored["id"], route, key.name)
        admitted = Admitted(request, key, Meter(ctx.api))
    elif ctx.api.has_form:
        form = FormBody(ctx.body, ctx.headers.get("content-type", ""))
        ctx.body = form.edit(edits, without=(*_OPERATOR_FIELDS, _EXTRA_ARGS, "priority"))
        admitted = Admitted(request, key, Meter(ctx.api))
    else:
        admitted = await _admit_json(ctx, edits, route, key, request)
    request.size_bytes = len(ctx.body)
    return admitted


async def _admit_json(
    ctx: RequestContext, edits: dict[str, Any], route: Route, key: ApiKey, request: QueuedRequest
) -> Admitted:
    body = await JsonBody.parse(ctx.body)
    stated = (_as_engines_read(_COUNT, body.get(name)) for name in ctx.api.max_tokens_fields)
    meter = Meter(ctx.api, ctx.body, await _count_choices(body), next(filter(None, stated), None))
    other_edits, removed = _without_operator_fields(body, key)
    edits |= other_edits
    if route.cache_per_key and ctx.api.uses_tokens:
        edits["cache_salt"] = _cache_salt(route, key, body.get("cache_salt"))
    if _as_engines_read(_FLAG, body.get("stream")):
        request.streams = True
        if body["stream"] is not True:
            removed.append("stream")  # or 1 would pass for the `true` that it equals
            edits["stream"] = True
        if ctx.api.has_stream_options:
            edits |= _asking_for_usage(body.get("stream_options"), route, meter)
    needs_response_id = False
    if ctx.path == RESPONSES:
        if stored_responses.service_tag_in(previous := body.get("previous_response_id")):
            request.only_on = stored_responses.replica_of(previous, route, key.name)
        # A caller may choose its own id, but not one that could replace another's response.
        own_id = body.get(stored_responses.ID_FIELD)
        if needs_response_id := not own_id or bool(stored_responses.service_tag_in(own_id)):
            removed.append(stored_responses.ID_FIELD)
    if removed or any(body.get(name) != value for name, value in edits.items()):
        ctx.body = body.edit(edits, without=removed)
    if route.by_prefix:
        request.prefix_hashes = ctx.api.prefix_hashes(body)
    return Admitted(request, key, meter, bool(body.get("return_token_ids")), needs_response_id)


def _as_engines_read(kind: TypeAdapter[_T], value: Any) -> _T | None:
    """Converts a value such as `"true"` or `100.0`. Returns None for one that they would refuse."""
    try:
        return None if value is None else kind.validate_python(value)
    except ValidationError:
        return None


def _asking_for_usage(options: Any, route: Route, meter: Meter) -> dict[str, Any]:
    """Returns the edit by which a stream has its usage, whatever the caller's `stream_options`."""
    if options is not None and not isinstance(options, dict):
        return {}  # the engine says what is wrong with them
    if not route.forces_usage:
        meter.note_asked(options or {})
    options = (options or {}) | {"include_usage": True}
    if route.continuous_usage:
        options["continuous_usage_stats"] = True
    return {"stream_options": options}


def _without_operator_fields(body: JsonBody, key: ApiKey) -> tuple[dict[str, Any], list[str]]:
    """Returns the edits and the removals that take out what only an operator may ask of vLLM."""
    edits, removed = {}, [name for name in _OPERATOR_FIELDS if name in body.raw]
    # A negative one goes ahead of everybody else's requests inside vLLM.
    if "priority" in body.raw and key.priority != "high":
        priority = body["priority"]
        if type(priority) is not int or priority < 0:
            removed.append("priority")
    if _EXTRA_ARGS in body.raw and isinstance(extra := body[_EXTRA_ARGS], dict):
        if len(body.raw[_EXTRA_ARGS]) > MAX_DECODED_BYTES:
            message = f"{_EXTRA_ARGS} is over {MAX_DECODED_BYTES >> 10} KiB."
            raise ApiError(400, message, param=_EXTRA_ARGS)
        edits[_EXTRA_ARGS] = {k: v for k, v in extra.items() if k not in _OPERATOR_FIELDS}
    return edits, removed


def _priority(key: ApiKey, headers: Mapping[str, str]) -> int:
    """Returns the priority that the request asks for, capped at the highest that its key allows."""
    requested = headers.get(PRIORITY_HEADER, "").lower() or "normal"
    if requested not in PRIORITY_ORDER:
        raise ApiError(400, f"{PRIORITY_HEADER} must be one of {', '.join(PRIORITY_ORDER)}.")
    return max(PRIORITY_ORDER[requested], PRIORITY_ORDER[key.priority])


def _cache_salt(route: Route, key: ApiKey, client_salt: object) -> str:
    """Returns a vLLM `cache_salt` that keeps this key's prefix cache apart from other keys'.

    A cache hit shortens the time to first token, and so reveals what others have asked.
    """
    message = f"{key.digest}/{client_salt}".encode()
    return hmac.new(route.token.encode(), message, "sha256").hexdigest()


async def _count_choices(body: JsonBody) -> int:
    """Returns `n` times the prompts. It rejects very many, which would count as one request."""
    for param in ("n", "best_of"):
        count = body.get(param)
        if count is not None and (type(count) not in (int, float) or not 1 <= count <= MAX_N):
            raise ApiError(400, f"{param} must be a number from 1 to {MAX_N}.", param=param)
    choices = await count_prompts(body) * int(body.get("n") or 1)
    if choices > MAX_CHOICES:
        raise too_many_choices()
    return choices
