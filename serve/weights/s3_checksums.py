"""Finds an S3 object's hashes: those that `push` wrote, S3's own checksums, and its ETag."""

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from serve.weights.source import Algorithm, Checksum
from serve.weights.verify import new_hash, read_chunks

# A CRC-32 costs a pull nothing, and only a SHA-256 can vouch for another replica's bytes.
_PUSHED: tuple[Algorithm, ...] = ("crc32", "sha256")
_NATIVE: tuple[Algorithm, ...] = ("crc32", "crc32c", "crc64nvme", "md5", "sha1", "sha256", "sha512")
# An MD5, with the number of parts after a multipart upload.
MD5_ETAG = re.compile(r'"?(?!0{32})(?P<md5>[0-9a-fA-F]{32})(-(?P<parts>\d{1,5}))?"?')
_ETAG_VARIABLE = "HEADRACE_S3_ETAG_IS_MD5"
_ETAG_ADVICE = f"if this server's ETags only look like MD5s, set {_ETAG_VARIABLE}=0"
_NATIVE_VARIABLE = "HEADRACE_S3_CHECKSUMS"
_NATIVE_ADVICE = f"if this server computes its checksums wrongly, set {_NATIVE_VARIABLE}=0"

Headers = Mapping[str, str]
Head = Callable[[int | None], Headers]  # requests the headers of a part, or of the whole object


def hash_metadata(path: Path, size: int) -> dict[str, str]:
    """Returns the user metadata in which `push` stores a file's hashes. Every server keeps it."""
    hashes = {algorithm: new_hash(algorithm, size) for algorithm in _PUSHED}
    for chunk in read_chunks(path, 0, size):
        for running in hashes.values():
            running.update(chunk)
    return {f"headrace-{name}": running.digest().hex() for name, running in hashes.items()}


def object_checksums(size: int, etag: str, seen: Headers | None, head: Head) -> list[Checksum]:
    """Returns an object's hashes with the fewest requests. `seen` are the headers of a GET."""
    headers = head(None) if seen is None else seen
    pushed = (Checksum.from_hex(a, headers.get(f"x-amz-meta-headrace-{a}")) for a in _PUSHED)
    if checksums := [checksum for checksum in pushed if checksum]:
        return checksums
    match = MD5_ETAG.fullmatch(etag)
    parts = int(match["parts"] or 0) if match else 0
    of_parts = []
    if match and headers and _etag_is_md5(headers):
        md5 = Checksum("md5", match["md5"].lower(), advice=_ETAG_ADVICE)
        if not parts:
            return [md5]
        of_parts.append(md5)
    if _is_on(_NATIVE_VARIABLE):
        if seen is not None:
            headers = head(None)  # the answer for a range has no checksum
        for checksum, is_whole in _native_checksums(headers, parts):
            (checksums if is_whole else of_parts).append(checksum)
    if of_parts and (part_bytes := _part_bytes(size, parts, head)):
        checksums += [replace(checksum, part_bytes=part_bytes) for checksum in of_parts]
    return checksums


def _native_checksums(headers: Headers, parts: int) -> Iterator[tuple[Checksum, bool]]:
    """Yields each of S3's own checksums, and whether it is of the whole object or of its parts."""
    for algorithm in _NATIVE:
        value, _, count = headers.get(f"x-amz-checksum-{algorithm}", "").partition("-")
        if checksum := Checksum.from_base64(algorithm, value):
            # S3 has no CRC-64 of parts.
            usual_type = "COMPOSITE" if parts and algorithm != "crc64nvme" else "FULL_OBJECT"
            is_whole = not count and headers.get("x-amz-checksum-type", usual_type) == "FULL_OBJECT"
            yield replace(checksum, advice=_NATIVE_ADVICE), is_whole


def etags_may_be_md5() -> bool:
    return _is_on(_ETAG_VARIABLE)


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("0", "false")


def _etag_is_md5(headers: Headers) -> bool:
    """Returns whether encryption leaves the ETag an MD5, which only AWS's default kind does."""
    if not etags_may_be_md5() or headers.get("x-amz-storage-class") == "EXPRESS_ONEZONE":
        return False
    encryption = headers.get("x-amz-server-side-encryption")
    return not encryption or (encryption == "AES256" and headers.get("server") == "AmazonS3")


def _part_bytes(size: int, parts: int, head: Head) -> int:
    """Returns the size of an upload's parts, or 0 unless its first and last show them all alike."""
    if parts <= 1:
        return size * parts
    first_bytes = int(head(1).get("content-length", 0))
    if not first_bytes or math.ceil(size / first_bytes) != parts:
        return 0
    last_bytes = int(head(parts).get("content-length", 0))
    return first_bytes if (parts - 1) * first_bytes + last_bytes == size else 0
