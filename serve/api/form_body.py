"""Reads and edits the text fields of a multipart form, without copying or decoding its files."""

from collections.abc import Collection, Mapping
from email.message import Message
from email.parser import BytesHeaderParser
from typing import NamedTuple

from serve.api.errors import ApiError

MAX_PARTS = 100
_MAX_HEAD_BYTES = 2 << 10
_MAX_FIELD_BYTES = 64 << 10
_MAX_PARAMETERS = 16


class _Part(NamedTuple):
    name: str
    head: bytes  # from the end of the boundary up to the content
    content: memoryview


class FormBody:
    """A form's parts, in their order. Raises a 400 for a body that is none."""

    def __init__(self, data: bytes, content_type: str) -> None:
        header = Message()
        _require_few_parameters(content_type.count(";"))
        header["content-type"] = content_type[:_MAX_HEAD_BYTES]
        boundary = header.get_boundary()
        if header.get_content_type() != "multipart/form-data" or not boundary:
            raise ApiError(400, "This route takes multipart/form-data, with `model` and `file`.")
        self._delimiter = b"\r\n--" + boundary.encode(errors="replace")
        self._parts: list[_Part] = []
        first = data.find(self._delimiter[2:])  # only this one needs no line break before it
        start = first + len(self._delimiter) - 2
        while first < 0 or not data.startswith(b"--", start):
            head_end = data.find(b"\r\n\r\n", start, start + _MAX_HEAD_BYTES) + 4
            end = data.find(self._delimiter, start)
            if not start < head_end <= end:
                raise ApiError(400, "The form is malformed or cut short.")
            if len(self._parts) == MAX_PARTS:
                raise ApiError(400, f"The form has over {MAX_PARTS} parts.")
            head = data[start:head_end]
            _require_few_parameters(head.count(b";"))
            headers = BytesHeaderParser().parsebytes(head.lstrip())
            name = str(headers.get_param("name", header="content-disposition"))
            self._parts.append(_Part(name, head, memoryview(data)[head_end:end]))
            start = end + len(self._delimiter)

    def get(self, name: str) -> str | None:
        """Returns the text of the last part of this name, which is the one that vLLM takes."""
        for part in reversed(self._parts):
            if part.name == name:
                return str(part.content[:_MAX_FIELD_BYTES], errors="replace")
        return None

    def edit(self, values: Mapping[str, str], without: Collection[str] = ()) -> bytes:
        """Returns the body with some fields set and others removed."""
        head = b'\r\nContent-Disposition: form-data; name="%b"\r\n\r\n'
        pieces: list[bytes | memoryview] = [self._delimiter[2:]]
        for name, text in values.items():
            pieces += [head % name.encode(), text.encode(), self._delimiter]
        for part in self._parts:
            if part.name not in values and part.name not in without:
                pieces += [part.head, part.content, self._delimiter]
        return b"".join([*pieces, b"--\r\n"])


def _require_few_parameters(semicolons: int) -> None:
    """Refuses a header on which the standard library's parser would take quadratic time."""
    if semicolons > _MAX_PARAMETERS:
        raise ApiError(400, f"A header of the form has over {_MAX_PARAMETERS} semicolons.")
