"""Checks a request's API key and limits, and gives it a priority, before it joins the queue.

A request that is rejected here does not count towards autoscaling.
"""

import hmac
from collections.abc import Mapping
from typing import Any

import orjson

from serve.api.errors import ApiError
from serve.api.paths import GENERATING_PATHS
from serve.api.prefixes import prefix_hashes
from serve.api.prompts import prompts_of
from serve.api.request_context import RequestContext
from serve.gateway.fair_queue import PRIORITY_ORDER, QueuedRequest
from serve.protocol import ApiKey, Route, token_digest

PRIORITY_HEADER = "x-headrace-priority"
MAX_N = 128  # the same as OpenAI's limit
MAX_CHOICES = 1024
_ANONYMOUS = ApiKey(digest="")


def admit(ctx: RequestContext, fields: dict[str, Any], route: Route) -> QueuedRequest:
    """Checks a request and returns its entry for the queue. Raises `ApiError` to reject it.

    `fields` is the parsed body. Both it and `ctx.body` are rewritten to what replicas must get.
    """
    key = require_key(route, ctx.headers)
    _check_choice_count(fields)
    edits = {}
    # Replicas know the model only by its served name, without the namespace.
    if served_name := route.full_names().get(fields.get("model") or route.key):
        edits["model"] = served_name
    if route.cache_per_key:
        edits["cache_salt"] = _cache_salt(route, key, fields.get("cache_salt"))
    if edits:
        fields |= edits
        ctx.body = orjson.dumps(fields)
    routes_by_prefix = route.by_prefix and ctx.path in GENERATING_PATHS
    return QueuedRequest(
        size_bytes=len(ctx.body),
        caller=key.digest,
        priority=_priority(key, ctx.headers),
        prefix_hashes=prefix_hashes(fields) if routes_by_prefix else (),
        streams=fields.get("stream") is True,
    )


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
    if digest:
        message = "The API key is not one of this model's."
    else:
        message = "This model needs an API key; send it as 'Authorization: Bearer KEY'."
    raise ApiError(401, message, code="invalid_api_key", headers={"www-authenticate": "Bearer"})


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


def _check_choice_count(fields: dict[str, Any]) -> None:
    """Rejects a request for very many completions, which the autoscaler would count as one."""
    for param in ("n", "best_of"):
        count = fields.get(param)
        if count is not None and (type(count) not in (int, float) or not 1 <= count <= MAX_N):
            raise ApiError(400, f"{param} must be a number from 1 to {MAX_N}.", param=param)
    if len(prompts_of(fields)) * (fields.get("n") or 1) > MAX_CHOICES:
        raise ApiError(400, f"n times the prompts is over {MAX_CHOICES}.", param="prompt")
