"""Whether a request may join the queue, and how far up. One that may not is no load."""

import hmac
from collections.abc import Mapping
from typing import Any

from serve.api.errors import ApiError
from serve.api.prompts import prompts_of
from serve.gateway.fair_queue import PRIORITY_ORDER
from serve.protocol import ApiKey, Route, token_digest

PRIORITY_HEADER = "x-headrace-priority"
MAX_N = 128  # OpenAI's
MAX_CHOICES = 1024
_ANYONE = ApiKey(digest="")


def offered_digest(headers: Mapping[str, str]) -> str:
    scheme, _, key = headers.get("authorization", "").partition(" ")
    return token_digest(key.strip()) if scheme.lower() == "bearer" and key.strip() else ""


def find_key(route: Route, digest: str) -> ApiKey | None:
    if route.keys is None:
        return _ANYONE
    # Every key is compared, and in full, so the time taken tells nothing about them.
    matches = [key for key in route.keys if hmac.compare_digest(key.digest, digest)]
    return matches[0] if matches else None


def require_key(route: Route, headers: Mapping[str, str]) -> ApiKey:
    digest = "" if route.keys is None else offered_digest(headers)
    if key := find_key(route, digest):
        return key
    missing = "This model needs an API key; send it as 'Authorization: Bearer KEY'."
    message = "The API key is not one of this model's." if digest else missing
    raise ApiError(401, message, code="invalid_api_key", headers={"www-authenticate": "Bearer"})


def rank_of(key: ApiKey, headers: Mapping[str, str]) -> int:
    """Anyone may ask for less than their key allows; asking for more gets what it allows."""
    asked = headers.get(PRIORITY_HEADER, "").lower() or "normal"
    if asked not in PRIORITY_ORDER:
        raise ApiError(400, f"{PRIORITY_HEADER} must be one of {', '.join(PRIORITY_ORDER)}.")
    return max(PRIORITY_ORDER[asked], PRIORITY_ORDER[key.priority])


def cache_salt(route: Route, key: ApiKey, callers_own: object) -> str:
    """A cache hit shows in the first token's time, and so tells what others have asked."""
    return hmac.new(
        route.token.encode(), f"{key.digest}/{callers_own}".encode(), "sha256"
    ).hexdigest()


def require_few_choices(fields: dict[str, Any]) -> None:
    """A request counts as one to the autoscaler, so it must not hold a fleet's worth of work."""
    for param in ("n", "best_of"):
        count = fields.get(param)
        if count is not None and (type(count) not in (int, float) or not 1 <= count <= MAX_N):
            raise ApiError(400, f"{param} must be a number from 1 to {MAX_N}.", param=param)
    if len(prompts_of(fields)) * (fields.get("n") or 1) > MAX_CHOICES:
        raise ApiError(400, f"n times the prompts is over {MAX_CHOICES}.", param="prompt")
