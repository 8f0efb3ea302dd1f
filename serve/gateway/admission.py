"""Checks a request's API key and limits, and gives it a priority, before it joins the queue.

A request that is rejected here does not count towards autoscaling.
"""

import hmac
from collections.abc import Mapping
from typing import Any, NamedTuple

from serve.api.errors import ApiError
from serve.api.json_body import MAX_DECODED_BYTES, JsonBody
from serve.api.prompts import MAX_CHOICES, count_prompts, too_many_choices
from serve.api.request_context import RequestContext
from serve.gateway.fair_queue import PRIORITY_ORDER, QueuedRequest
from serve.protocol import DELIVERED_FIELD, ApiKey, Route, token_digest

PRIORITY_HEADER = "x-headrace-priority"
MAX_N = 128  # the same as OpenAI's limit
_ANONYMOUS = ApiKey(digest="")
# The first two name hosts that vLLM then connects to, and the third turns the operator's off.
_OPERATOR_FIELDS = ("kv_transfer_params", "ec_transfer_params", "watermarking", DELIVERED_FIELD)
_EXTRA_ARGS = "vllm_xargs"  # vLLM's connectors read the same fields from here


class Admitted(NamedTuple):
    """What the gateway keeps of a request besides its body."""

    request: QueuedRequest
    wants_token_ids: bool


async def admit(ctx: RequestContext, model: str | None, route: Route) -> Admitted:
    """Checks a request, and rewrites its body to what replicas must get. Raises `ApiError`."""
    key = require_key(route, ctx.headers)
    body = await JsonBody.parse(ctx.body)
    await _check_choice_count(body)
    edits, removed = _without_operator_fields(body, key)
    # Replicas know the model only by its served name, without the namespace.
    if served_name := route.full_names().get(model or route.key):
        edits["model"] = served_name
    if route.cache_per_key:
        edits["cache_salt"] = _cache_salt(route, key, body.get("cache_salt"))
    if edits or removed:
        ctx.body = body.edit(edits, without=removed)
    request = QueuedRequest(
        size_bytes=len(ctx.body),
        caller=key.digest,
        priority=_priority(key, ctx.headers),
        prefix_hashes=ctx.api.prefix_hashes(body) if route.by_prefix else (),
        streams=body.get("stream") is True,
    )
    return Admitted(request, wants_token_ids=bool(body.get("return_token_ids")))


def bearer_digest(headers: Mapping[str, str]) -> str:
    """Returns the digest of the request's API key, or an empty string if it has none."""
    scheme, _, key = headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not key.strip():
        return ""
    return token_digest(key.strip())


def find_key(route: Route, digest: str) -> ApiKey | None:
    """Returns the service's key with this digest, or an anonymous key if it needs none."""
    if route.keys is None:
        return _ANONYMOUS
    # Every key is compared, and in full, so the time taken reveals nothing about them.
    matches = [key for key in route.keys if hmac.compare_digest(key.digest, digest)]
    return matches[0] if matches else None


def require_key(route: Route, headers: Mapping[str, str]) -> ApiKey:
    """Returns the request's key. Raises a 401 if it is not one of the service's."""
    if route.keys is None:
        return _ANONYMOUS
    digest = bearer_digest(headers)
    if key := find_key(route, digest):
        return key
    raise invalid_key(digest)


def invalid_key(digest: str) -> ApiError:
    if digest:
        message = "The API key is not one of this model's."
    else:
        message = "This model needs an API key; send it as 'Authorization: Bearer KEY'."
    return ApiError(401, message, code="invalid_api_key", headers={"www-authenticate": "Bearer"})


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


async def _check_choice_count(body: JsonBody) -> None:
    """Rejects a request for very many completions, which the autoscaler would count as one."""
    for param in ("n", "best_of"):
        count = body.get(param)
        if count is not None and (type(count) not in (int, float) or not 1 <= count <= MAX_N):
            raise ApiError(400, f"{param} must be a number from 1 to {MAX_N}.", param=param)
    if await count_prompts(body) * (body.get("n") or 1) > MAX_CHOICES:
        raise too_many_choices()
