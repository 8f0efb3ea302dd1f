"""Downloads files as parallel byte ranges, written straight into place, in constant memory."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

from headrace_core.errors import HeadraceError
from serve.weights.connections import (
    INITIAL_CONNECTIONS,
    CpuMeter,
    has_room_for_more,
    max_connections,
)
from serve.weights.disk import DirtyPageLimiter
from serve.weights.partial_file import PartialFile
from serve.weights.range_queue import RangeQueue
from serve.weights.ranges import JOURNAL_FOLDER, Arrived, Range, split_into_ranges
from serve.weights.retry import PullStopped, Retries
from serve.weights.source import Checksum, File, Progress, Source, StoreUnreachable, total_bytes
from serve.weights.supplier import Advice, Offer, Supplier
from serve.weights.verify import BadFile

log = logging.getLogger(__name__)

_GROWTH_INTERVAL_S = 0.1
MAX_FETCHES = 3  # of a file that does not match its hash
_MAX_FAILED_OFFERS = 3  # of one range


def download(
    source: Source,
    files: Sequence[File],
    folder: Path,
    progress: Progress,
    retries: Retries,
    supplier: Supplier | None = None,
) -> None:
    """Downloads and verifies the files in `folder`/files, going on from what is there.

    Until this returns, only the ranges that the folder's journal counts may be read.
    """
    (folder / JOURNAL_FOLDER).mkdir(parents=True, exist_ok=True)
    _Downloader(source, files, folder, progress, retries, supplier).run()


class _Downloader:
    """Runs the threads of one download, and counts their progress."""

    def __init__(
        self,
        source: Source,
        files: Sequence[File],
        folder: Path,
        progress: Progress,
        retries: Retries,
        supplier: Supplier | None,
    ) -> None:
        self._source, self._supplier = source, supplier
        self._progress, self._retries = progress, retries
        self._stop = threading.Event()
        self._targets = {f: PartialFile(f, folder, partial(self._checksums, f)) for f in files}
        self._queue = RangeQueue(split_into_ranges(files), self._advise)
        self._lock = threading.Lock()
        self._total_bytes = total_bytes(files)
        self._done_bytes = sum(a.size for t in self._targets.values() for a in t.arrived.values())
        self._unverified = {file for file in files if file.size}
        self._failed_offers: Counter[Range] = Counter()
        self._bad_fetches: Counter[File] = Counter()
        self._store_only: set[File] = set()
        self._errors: list[BaseException] = []
        self._dirty_pages, self._cpu = DirtyPageLimiter(), CpuMeter()

    def run(self) -> None:
        self._count(0)
        if self._unverified:
            self._run_threads()
        if self._errors:
            raise self._errors[0]

    def _run_threads(self) -> None:
        max_threads, threads = max_connections(), 0
        with ThreadPoolExecutor(max_threads, "download") as pool:
            try:
                wanted = INITIAL_CONNECTIONS
                while True:
                    for _ in range(threads, wanted):
                        pool.submit(self._work)
                    threads = wanted
                    if self._stop.wait(_GROWTH_INTERVAL_S):
                        return
                    self._count(0)  # lets the caller stop a download in which nothing arrives
                    if has_room_for_more(threads, *self._cpu.read()) and self._queue.needs_threads:
                        wanted = min(2 * threads, max_threads)
                        self._cpu.restart()
            finally:
                self._end()

    def _end(self) -> None:
        self._stop.set()
        self._queue.close()

    def _work(self) -> None:
        """Fetches ranges until the download ends. A failure ends it."""
        try:
            while taken := self._queue.take():
                self._fetch(*taken)
        except BaseException as error:
            self._errors.append(error)
            self._end()

    def _advise(self, part: Range) -> Offer | Advice:
        if (
            self._supplier is None
            or self._targets[part.file].arrived[part].size
            or part.file in self._store_only
            or self._failed_offers[part] >= _MAX_FAILED_OFFERS
        ):
            return Advice.ORIGIN
        return self._supplier.offer(part)

    def _fetch(self, part: Range, offer: Offer | None) -> None:
        target = self._targets[part.file]
        if target.arrived[part].size and not target.is_as_recorded(part):
            self._discard(part)
        if offer and not self._take_offer(part, offer):
            self._queue.put_back([part])
            return
        if target.arrived[part].size < part.size:
            self._read_store(part)
        try:
            if not target.finish(part, self._stop):
                return
        except BadFile as error:
            self._fetch_again(target, error)
            return
        with self._lock:
            self._unverified.remove(part.file)
            is_last = not self._unverified
        if is_last:
            self._end()

    def _read_store(self, part: Range) -> None:
        """Reads the rest of a range from the store. A retry goes on from the last byte written."""
        arrived = self._targets[part.file].arrived
        with self._retries.attempts(self._stop) as attempts:
            while arrived[part].size < part.size:
                try:
                    chunks = self._source.read(part.file, part.start + arrived[part].size, part.end)
                    self._write(part, chunks, attempts.note_progress, supplied=False)
                except StoreUnreachable as error:
                    attempts.wait_after(error)

    def _take_offer(self, part: Range, offer: Offer) -> bool:
        """Writes a supplier's bytes. Returns whether they all came, and had the CRC it gave."""
        target = self._targets[part.file]
        try:
            self._write(part, offer.chunks, lambda: None, supplied=True)
            if offer.crc32 not in (None, target.arrived[part].crc32):
                raise BadFile("its bytes do not match their CRC-32")
        except (HeadraceError, OSError) as error:  # an error of this disk returns with the store's
            if self._stop.is_set():
                raise
            self._failed_offers[part] += 1
            self._reject(part, str(error))
            return False
        target.record(part, target.arrived[part])
        return True

    def _write(
        self,
        part: Range,
        chunks: Generator[bytes, None, None],
        on_chunk: Callable[[], None],
        *,
        supplied: bool,
    ) -> None:
        """Adds chunks to a range until it is whole. It closes them, as other readers may wait."""
        target = self._targets[part.file]
        with closing(chunks), target.appending(part, supplied=supplied) as append:
            for chunk in chunks:
                if target.arrived[part].size + len(chunk) > part.size:
                    raise HeadraceError(f"{part.file.path} is longer than it was listed")
                append(chunk)
                if self._stop.is_set():
                    raise PullStopped
                if chunk:
                    self._count(len(chunk))
                    self._dirty_pages.add(target.path, len(chunk))
                    self._cpu.count_this_thread()
                    on_chunk()
        if missing_bytes := part.size - target.arrived[part].size:
            raise StoreUnreachable(f"{part.file.path} ended {missing_bytes} bytes early")

    def _fetch_again(self, target: PartialFile, error: BadFile) -> None:
        """Drops a bad file's supplied ranges or, if it has none, all of it."""
        file = target.file
        self._store_only.add(file)
        if parts := [part for part, arrived in target.arrived.items() if arrived.supplied]:
            for part in parts:
                self._reject(part, f"{file.path} is damaged: {error}")
            target.restart_hash()
        else:
            parts = list(target.arrived)
            target.start_over()
            self._count(-file.size)
            self._bad_fetches[file] += 1
            if self._bad_fetches[file] == MAX_FETCHES:
                raise BadFile(
                    f"{file.path} of {self._source.name} was damaged in each of "
                    f"{MAX_FETCHES} downloads: {error}"
                )
        log.warning("%s arrived damaged, and is fetched again: %s", file.path, error)
        self._queue.put_back(parts)

    def _reject(self, part: Range, reason: str) -> None:
        self._discard(part)
        if self._supplier:
            self._supplier.reject(part, reason)

    def _discard(self, part: Range) -> None:
        target = self._targets[part.file]
        lost_bytes = target.arrived[part].size
        target.record(part, Arrived())
        self._count(-lost_bytes)

    def _checksums(self, file: File) -> list[Checksum]:
        return self._retries.call(partial(self._source.checksums, file), self._stop)

    def _count(self, new_bytes: int) -> None:
        with self._lock:
            self._done_bytes += new_bytes
            self._progress(self._done_bytes, self._total_bytes)
