"""Finds a request's API key, and gives each key the name and the limits of its team.

A team is the keys of one name in one namespace. Where their lines differ, the strictest holds.
"""

from collections.abc import Container, Iterable, Mapping

from serve.api.errors import ApiError
from serve.protocol import ApiKey, Limits, Route, token_digest

ANONYMOUS = ApiKey(digest="")
# Clients send these to a server that needs no key, so they say nothing about whose request it is.
_PLACEHOLDERS = "empty none dummy not-needed no-key sk-no-key-required token-abc123 ollama"
PLACEHOLDER_DIGESTS = frozenset(
    token_digest(key)
    for word in _PLACEHOLDERS.split()
    for key in (word, word.upper(), word.capitalize())
)


def key_digest(headers: Mapping[str, str], known: Container[str]) -> str:
    """Returns the digest of a request's API key, or an empty string if it has none.

    Anthropic's clients may send both headers, of which one then holds a placeholder.
    """
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    keys = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    digests = [token_digest(key.strip()) for key in keys if key.strip()]
    return next((digest for digest in digests if digest in known), digests[0] if digests else "")


def require_key(keys: Mapping[str, ApiKey] | None, digest: str, unix_s: float) -> ApiKey:
    """Returns a service's key by its digest. Raises a 401 if it has none such, and is not open."""
    if keys is None:
        return ANONYMOUS
    key = keys.get(digest)
    if not key:
        raise invalid_key(digest)
    if key.has_expired(unix_s):
        raise _unauthorized("The API key has expired.")
    return key


def invalid_key(digest: str) -> ApiError:
    if digest:
        return _unauthorized("The API key is not one of this model's.")
    return _unauthorized("This model needs an API key; send it as 'Authorization: Bearer KEY'.")


def merge_keys(routes: Iterable[Route]) -> dict[str, dict[str, ApiKey]]:
    """Returns the keys of one namespace's services, by service and digest, as they are in force."""
    keys_by_service = {route.key: route.keys for route in routes if route.keys is not None}
    lines = dict.fromkeys(key for keys in keys_by_service.values() for key in keys)
    names: dict[str, str] = {}
    expiries_s: dict[str, float] = {}
    for key in lines:
        if key.name:
            names.setdefault(key.digest, key.name)
        if key.expires_s is not None:
            expiries_s[key.digest] = min(key.expires_s, expiries_s.get(key.digest, key.expires_s))
    limits: dict[str, Limits] = {}
    for key in lines:
        name = names.setdefault(key.digest, f"unnamed-{key.digest[:8]}")
        limits[name] = _strictest(key.limits, limits.get(name, key.limits))
    merged = {
        key: ApiKey(
            digest=key.digest,
            priority=key.priority,
            name=names[key.digest],
            limits=limits[names[key.digest]],
            expires_s=expiries_s.get(key.digest),
        )
        for key in lines
    }
    return {
        service: {key.digest: merged[key] for key in keys}
        for service, keys in keys_by_service.items()
    }


def _strictest(one: Limits, other: Limits) -> Limits:
    if one == other:
        return one
    pairs = zip(one, other, strict=True)
    return Limits._make(min((n for n in pair if n is not None), default=None) for pair in pairs)


def _unauthorized(message: str) -> ApiError:
    return ApiError(401, message, code="invalid_api_key", headers={"www-authenticate": "Bearer"})
