"""HTTP errors in OpenAI's shape."""

import orjson

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "service_unavailable_error",
    504: "timeout_error",
}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers or {}

    @classmethod
    def from_body(cls, status: int, body: bytes) -> "ApiError":
        """Another server's error, in whatever shape it came."""
        try:
            error = orjson.loads(body)["error"]
            words = {name: v for name in ("param", "code") if isinstance(v := error.get(name), str)}
            return cls(
                status, str(error["message"]), param=words.get("param"), code=words.get("code")
            )
        except (ValueError, LookupError, TypeError, AttributeError):
            return cls(
                status, body[:500].decode(errors="replace") or f"The replica answered {status}."
            )

    def body(self) -> bytes:
        general = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {
            "message": str(self).encode(errors="replace").decode(),
            "type": _TYPES.get(self.status, general),
            "param": self.param,
            "code": self.code,
        }
        return orjson.dumps({"error": error})


def model_not_found(model: str) -> ApiError:
    message = f"The model {model[:200]!r} does not exist; GET /v1/models lists those that do."
    return ApiError(404, message, param="model", code="model_not_found")


def no_chat_template() -> ApiError:
    return ApiError(400, "This model has no chat template; use /v1/completions.", param="messages")


def context_exceeded(context_tokens: int, detail: str, param: str) -> ApiError:
    message = f"This model's maximum context length is {context_tokens} tokens, and {detail}."
    return ApiError(400, message, param=param, code="context_length_exceeded")
