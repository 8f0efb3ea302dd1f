"""Defines HTTP errors in OpenAI's shape."""

from typing import Any

import orjson

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "service_unavailable_error",
    504: "timeout_error",
}
# An error event has no status, so one that has no code of its own gets its status's.
_EVENT_CODES = {
    429: "queue_full",
    500: "server_error",
    502: "replica_failed",
    503: "model_unavailable",
    504: "timeout",
}


class ApiError(Exception):
    """An error that the client is sent, as a response or as the last event of a stream."""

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
        self.status = status
        self.param = param
        self.code = code
        self.headers = headers or {}

    @classmethod
    def from_body(cls, status: int, body: bytes) -> "ApiError":
        """Parses another server's error. A body in another shape becomes the message."""
        try:
            return cls.from_object(status, orjson.loads(body)["error"])
        except (ValueError, LookupError, TypeError, AttributeError):
            text = body[:500].decode(errors="replace")
            return cls(status, text or f"The replica answered {status}.")

    @classmethod
    def from_object(cls, status: int, error: dict[str, Any]) -> "ApiError":
        """Takes the value of `error` in another server's answer."""
        param, code = error.get("param"), error.get("code")
        return cls(
            status,
            str(error.get("message", error)),
            param=param if isinstance(param, str) else None,
            code=code if isinstance(code, str) else None,  # vLLM's is a number
        )

    @property
    def message(self) -> str:
        """Its text, without any lone surrogate that it quotes, which orjson refuses to encode."""
        return str(self).encode(errors="replace").decode()

    def body(self) -> bytes:
        default_type = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {
            "message": self.message,
            "type": _ERROR_TYPES.get(self.status, default_type),
            "param": self.param,
            "code": self.code,
        }
        return orjson.dumps({"error": error})

    def with_code(self) -> "ApiError":
        """Returns it with a code, which a stream's last event has in the place of a status."""
        default_code = "server_error" if self.status >= 500 else "invalid_request"
        self.code = self.code or _EVENT_CODES.get(self.status, default_code)
        return self


def model_not_found(model: str) -> ApiError:
    message = f"The model {model[:200]!r} does not exist; GET /v1/models lists those that do."
    return ApiError(404, message, param="model", code="model_not_found")


def no_chat_template() -> ApiError:
    return ApiError(400, "This model has no chat template; use /v1/completions.", param="messages")


def context_exceeded(context_tokens: int, detail: str, param: str) -> ApiError:
    message = f"This model's maximum context length is {context_tokens} tokens, and {detail}."
    return ApiError(400, message, param=param, code="context_length_exceeded")
