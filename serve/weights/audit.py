"""Reads the cache's files again, and removes the damaged ones so that they are fetched anew."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from headrace_core.errors import HeadraceError
from serve.weights import verify
from serve.weights.cache import WeightCache
from serve.weights.disk import translate_disk_errors
from serve.weights.ranges import Journal
from serve.weights.s3_checksums import etags_may_be_md5
from serve.weights.source import Checksum, File, total_bytes

BY_JOURNAL = "crc32 of its download"


@dataclass(frozen=True)
class Audit:
    """What was found in one model of the cache. Both mappings are by a file's path."""

    digest: str
    bytes: int
    verified: dict[str, str]  # how
    damaged: dict[str, str]  # why


def audit_cache(cache: WeightCache) -> Iterator[Audit]:
    """Checks one model after another. It needs no store, and replicas may run meanwhile."""
    for entry, files in cache.entries():
        verified, damaged = {}, {}
        trusts_etags = _has_md5_etags(entry, files)
        for file in files:
            try:
                verified[file.path] = _check(entry, file, trusts_etags)
            except verify.BadFile as error:
                damaged[file.path] = str(error)
                with translate_disk_errors(entry):
                    (entry / "files" / file.path).unlink(missing_ok=True)
        yield Audit(entry.name, total_bytes(files), verified, damaged)


def _has_md5_etags(entry: Path, files: Sequence[File]) -> bool:
    """Returns whether any file matches its ETag. Those of SSE-KMS only look like MD5s."""
    for file in sorted(files, key=lambda file: file.size) if etags_may_be_md5() else ():
        if file.size and (md5 := Checksum.from_hex("md5", file.version)):
            with suppress(verify.BadFile, OSError):
                verify.check_hash(entry / "files" / file.path, file.size, md5)
                return True
    return False


def _check(entry: Path, file: File, trusts_etags: bool) -> str:
    """Returns the best check that the file has passed, or raises `BadFile`."""
    path, journal = entry / "files" / file.path, Journal(entry, file)
    try:
        if (size := path.stat().st_size) != file.size:
            raise verify.BadFile(f"it has {size:,} of {file.size:,} bytes")
        if not size:
            return verify.BY_SIZE
        recorded = journal.read_check()
        if checksum := recorded.checksum if recorded else _checksum_in_version(file, trusts_etags):
            return verify.check_hash(path, file.size, checksum).method
        if recorded:
            for part, arrived in journal.read().items():
                if verify.crc32_of(path, part.start, part.end) != arrived.crc32:
                    raise verify.BadFile(f"it has changed after byte {part.start:,}")
            return BY_JOURNAL
        return verify.check_structure(path).method
    except FileNotFoundError:
        raise verify.BadFile("it is missing") from None
    except PermissionError as error:
        raise HeadraceError(f"{path} cannot be read: {error.strerror}") from None
    except OSError as error:
        raise verify.BadFile(f"it cannot be read: {error.strerror}") from None


def _checksum_in_version(file: File, trusts_etags: bool) -> Checksum | None:
    """Returns the hash of a file that was cached unchecked: the Hub's, or a one-part ETag."""
    md5 = Checksum.from_hex("md5", file.version) if trusts_etags else None
    return (
        md5
        or Checksum.from_hex("sha256", file.version)
        or Checksum.from_hex("git-sha1", file.version)
    )
