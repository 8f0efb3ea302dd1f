"""Reads and edits a request's JSON body without decoding its large values.

Decoding 16 MiB of token ids would hold the event loop for most of a second, and take ten times the
memory. So a body is only split into its fields, each of which is decoded when it is asked for.
"""

import asyncio
import codecs
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
import pydantic_core

from serve.api.errors import ApiError

MAX_DEPTH = 64
MAX_CONTAINERS = 200_000  # objects and arrays
MAX_FIELDS = 1000
MAX_DECODED_BYTES = 128 << 10  # of one field
_SLICE_BYTES = 32 << 10  # at most a few milliseconds' work
_BRACKET = re.compile(rb"([\[\]{}])")
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[]{},"))


class _ModelField(msgspec.Struct):
    model: str | None = None


_decode_model = msgspec.json.Decoder(_ModelField).decode
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class JsonShape(NamedTuple):
    """How large a JSON object or array is. What stands inside its strings does not count."""

    items: int  # its own fields or elements; 1 if it has none
    values: int  # the same at every depth


class JsonBody(Mapping[str, Any]):
    """A request's fields by name. Of a value over `MAX_DECODED_BYTES` it gives only the start.

    `raw` has each field's whole JSON, which `msgspec` can encode again as it is.
    """

    def __init__(self, raw: dict[str, msgspec.Raw]) -> None:
        self.raw = raw

    @classmethod
    async def parse(cls, data: bytes) -> "JsonBody":
        """Splits a body into its fields. Raises a 400 unless it is an object within the limits."""
        is_plain = len(data) <= _SLICE_BYTES and data.count(b"[") + data.count(b"{") <= MAX_DEPTH
        try:
            if is_plain and data.count(b",") < MAX_FIELDS:
                data.decode()  # msgspec does not check the strings that it skips
                return cls(_decode_fields(data))
            shape = await measure(data)
            if shape.items > MAX_FIELDS and data.lstrip(b" \t\r\n")[:1] == b"{":
                raise ApiError(400, f"The request body has over {MAX_FIELDS:,} fields.")
            body = cls(_decode_fields(data))
        except msgspec.ValidationError:
            raise _not_an_object() from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise _not_json(error) from None
        await asyncio.sleep(0)  # so that the caller's work is not added to this step's
        return body

    def __getitem__(self, name: str) -> Any:
        start = bytes(memoryview(self.raw[name])[:MAX_DECODED_BYTES])
        try:
            return pydantic_core.from_json(start, allow_partial="trailing-strings")
        except ValueError as error:
            raise _not_json(error) from None

    def __contains__(self, name: object) -> bool:
        return name in self.raw

    def __iter__(self) -> Iterator[str]:
        return iter(self.raw)

    def __len__(self) -> int:
        return len(self.raw)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.raw else default

    def edit(self, values: Mapping[str, Any], without: Collection[str] = ()) -> bytes:
        """Sets some fields and removes others, and returns the body that results."""
        for name in without:
            self.raw.pop(name, None)
        for name, value in values.items():
            self.raw[name] = msgspec.Raw(msgspec.json.encode(value))
        return msgspec.json.encode(self.raw)


def model_of(data: bytes) -> str | None:
    """Returns a body's `model`. It builds nothing else, so it can come before the API key check."""
    try:
        return _decode_model(data).model
    except msgspec.ValidationError as error:
        if "$.model" in str(error):
            raise ApiError(400, "model must be a string.", param="model") from None
        raise _not_an_object() from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise _not_json(error) from None
    except RecursionError:
        raise _too_deep() from None


async def measure(data: bytes | msgspec.Raw) -> JsonShape:
    """Counts the items of a JSON text, and lets other tasks run between its slices.

    Raises a 400 if it has too many objects and arrays or is too deep, and `UnicodeDecodeError`.
    """
    view, utf8 = memoryview(data), codecs.getincrementaldecoder("utf-8")()
    items = values = 1
    depth = containers = 0
    in_string, escape = False, b""
    for start in range(0, len(view), _SLICE_BYTES):
        if start:
            await asyncio.sleep(0)
        piece = view[start : start + _SLICE_BYTES]
        utf8.decode(piece)
        # Without its escaped backslashes and quotes, every quote begins or ends a string.
        text = (escape + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        escape = b"\\" if text.endswith(b"\\") else b""
        parts = text.split(b'"')
        structure = b"".join(parts[in_string::2]).translate(None, _NOT_STRUCTURE)
        in_string ^= len(parts) % 2 == 0
        for token in _BRACKET.split(structure):
            if token in (b"[", b"{"):
                depth, containers = depth + 1, containers + 1
                if depth > MAX_DEPTH:
                    raise _too_deep()
            elif token in (b"]", b"}"):
                depth -= 1
            else:  # a run of commas
                values += len(token)
                items += len(token) if depth == 1 else 0
        if containers > MAX_CONTAINERS:
            raise ApiError(400, f"The request body has over {MAX_CONTAINERS:,} objects and arrays.")
    return JsonShape(items, values)


def _not_json(error: Exception) -> ApiError:
    return ApiError(400, f"The request body is not valid JSON: {error}")


def _not_an_object() -> ApiError:
    return ApiError(400, "The request body must be a JSON object.")


def _too_deep() -> ApiError:
    return ApiError(400, f"The request body is nested more than {MAX_DEPTH} deep.")
