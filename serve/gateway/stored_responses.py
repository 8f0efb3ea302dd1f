"""Makes the id of a response say which replica stores it, so that any gateway finds it again.

vLLM takes a response's id from the request. Ours has hashes of the service and of the replica, a
random part, and a signature by which only the team that made the response can use it.
"""

import hashlib
import hmac
import re
import secrets

from serve.api.errors import ApiError
from serve.protocol import Route

ID_FIELD = "request_id"
_ID = re.compile(r"resp_([0-9a-f]{16})([0-9a-f]{8})[0-9a-f]{16}([0-9a-f]{16})")


def service_tag(route: Route) -> str:
    return _hash(route.key)[:16]


def new_id(route: Route, replica_id: str, key_name: str) -> str:
    start = f"resp_{service_tag(route)}{_hash(replica_id)[:8]}{secrets.token_hex(8)}"
    return start + _signature(start, route, key_name)


def service_tag_in(response_id: object) -> str | None:
    """Returns the `service_tag` in an id, or None if it is not one that a gateway made."""
    match = _ID.fullmatch(response_id) if isinstance(response_id, str) else None
    return match[1] if match else None


def replica_of(response_id: str, route: Route, key_name: str) -> str:
    """Returns the id of the replica that has a response. Raises a 404."""
    match = _ID.fullmatch(response_id)
    signature = _signature(response_id[:-16], route, key_name)
    if not match or not hmac.compare_digest(match[3], signature):
        raise not_found(response_id)
    for endpoint in route.endpoints:
        if _hash(endpoint.id).startswith(match[2]):
            return endpoint.id
    raise replica_gone()


def not_found(response_id: str) -> ApiError:
    return ApiError(404, f"There is no response {response_id}.", code="response_not_found")


def replica_gone() -> ApiError:
    message = "The replica that stored this response has gone; send the whole conversation again."
    return ApiError(404, message, code="response_not_found")


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _signature(start: str, route: Route, key_name: str) -> str:
    return hmac.new(route.token.encode(), f"{start}/{key_name}".encode(), "sha256").hexdigest()[:16]
