"""Unpacks a request's body as its Content-Encoding says."""

import asyncio
import zlib
from collections.abc import AsyncIterator

from serve.api.errors import ApiError

ENCODINGS = ("gzip", "x-gzip", "deflate")
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_SLICE_BYTES = 256 << 10


def unsupported_encoding(encoding: str) -> ApiError:
    message = f"The Content-Encoding {encoding[:40]!r} is not supported; use gzip, or none."
    return ApiError(415, message, headers={"accept-encoding": "gzip, deflate"})


async def decompress(data: bytes, encoding: str) -> AsyncIterator[bytes]:
    """Yields the content in slices, so that the caller can stop at its limit. Raises a 400."""
    unpacker = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        for start in range(0, len(data), _SLICE_BYTES):
            pending = data[start : start + _SLICE_BYTES]
            while part := unpacker.decompress(pending, _SLICE_BYTES):
                yield part
                pending = unpacker.unconsumed_tail
                await asyncio.sleep(0)
            if unpacker.unused_data:
                raise zlib.error("more follows its end")
        if not unpacker.eof:
            raise zlib.error("it is cut short")
    except zlib.error as error:
        raise ApiError(400, f"The request body is not valid {encoding}: {error}.") from None
