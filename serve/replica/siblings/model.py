"""Takes one model's ranges from siblings while it is pulled, and gives those that are here."""

import logging
import math
import threading
import time
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor

from pydantic import ValidationError

from headrace_core.backoff import Backoff
from serve.protocol import MAX_SIBLINGS, Siblings
from serve.replica.siblings.claims import Claims, Holder, Report
from serve.replica.siblings.client import SiblingClient, SiblingFailed, SiblingSilent
from serve.replica.siblings.server import FilePart
from serve.weights.cache import WeightCache
from serve.weights.connections import MAX_CONNECTIONS
from serve.weights.ranges import RANGE_BYTES, Range, split_into_ranges
from serve.weights.source import File
from serve.weights.supplier import Advice, Offer

log = logging.getLogger(__name__)
# Between exchanges, unless there is a bid. With many siblings the rate of questions is the limit.
_MIN_PAUSE_S, _MAX_QUESTIONS_PER_S = 0.25, 16
_GATHER_BIDS_S = 0.005
_HELD_VALID_S = 0.1
_SILENT_BACKOFF = Backoff(first_s=5, max_s=60)


class SharedModel:
    """Implements `Supplier` for one listing. `siblings` may wait for the autoscaler's word."""

    def __init__(
        self,
        digest: str,
        files: list[File],
        boot_id: str,
        client: SiblingClient,
        siblings: Callable[[], Siblings | None],
        is_serving: Callable[[], bool],
    ) -> None:
        self.name = f"{digest}-{RANGE_BYTES}"  # another release may cut other ranges
        self.taken_bytes = 0
        self._digest, self._files, self._cache = digest, files, WeightCache.from_environment()
        self._ranges = split_into_ranges(files)
        self._numbers = {part: number for number, part in enumerate(self._ranges)}
        self._client, self._siblings, self._is_serving = client, siblings, is_serving
        self._claims, self._lock = Claims(boot_id, MAX_CONNECTIONS), threading.Lock()
        self._held_valid_until_s = -math.inf
        self._has_begun = self._has_exchanged = False
        self._wake = threading.Event()
        self._silent: dict[str, tuple[int, float]] = {}  # by URL: how often, and when to ask again

    def offer(self, part: Range) -> Offer | Advice:
        number, now_s = self._numbers[part], time.monotonic()
        with self._lock:
            if not self._has_begun:  # a model that is cached never gets here, and asks nobody
                self._has_begun = self._claims.is_pulling = True
                self._claims.progress_s, self._held_valid_until_s = now_s, -math.inf
                threading.Thread(target=self._exchange_until_pulled, daemon=True).start()
            if not self._has_exchanged:
                return Advice.LATER
            choice = self._claims.choose(number, now_s)
            if self._claims.has_bids:
                self._wake.set()
        if isinstance(choice, Holder):
            return Offer(self._read(number, choice.url), choice.crc32)
        return Advice.ORIGIN if choice == "store" else Advice.LATER

    def reject(self, part: Range, reason: str) -> None:
        log.warning("a sibling's range of %s is fetched again: %s", part.file.path, reason)
        with self._lock:
            self._claims.reject(self._numbers[part])

    def note_progress(self) -> None:
        self._claims.progress_s = time.monotonic()

    def end_pull(self) -> None:
        with self._lock:
            self._claims.stop_pulling()
            self._held_valid_until_s = -math.inf
        self._wake.set()

    def answer(self, question: bytes) -> bytes:
        report = Report.model_validate_json(question)
        with self._lock:
            self._read_held()
            answer = self._claims.answer(report, self._is_serving(), time.monotonic())
        return answer.model_dump_json().encode()

    def open_range(self, number: int) -> FilePart:
        if number not in self._claims.held:
            raise LookupError(number)
        part = self._ranges[number]
        return FilePart(self._cache.open_file(self._digest, part.file), part.start, part.end)

    def _read(self, number: int, url: str) -> Generator[bytes]:
        size_bytes = self._ranges[number].size
        try:
            yield from self._client.read(url, f"/weights/{self.name}/{number}", size_bytes)
            with self._lock:
                self.taken_bytes += size_bytes
        finally:
            with self._lock:
                self._claims.end_read(number)

    def _read_held(self) -> None:
        if time.monotonic() > self._held_valid_until_s:
            held = self._cache.held_ranges(self._digest, self._files)
            self._claims.hold({self._numbers[part]: crc32 for part, crc32 in held.items()})
            is_final = not self._claims.is_pulling and len(held) == len(self._ranges)
            self._held_valid_until_s = math.inf if is_final else time.monotonic() + _HELD_VALID_S

    def _exchange_until_pulled(self) -> None:
        try:
            with ThreadPoolExecutor(MAX_SIBLINGS, "exchange") as pool:
                while self._claims.is_pulling:
                    siblings = self._siblings()
                    self._exchange(pool, siblings)
                    pause_s = len(siblings.urls) / _MAX_QUESTIONS_PER_S if siblings else 0
                    if self._wake.wait(max(_MIN_PAUSE_S, pause_s)):
                        time.sleep(_GATHER_BIDS_S)
        finally:
            with self._lock:  # after an error here, the pull goes on from the store
                self._claims.stop_pulling()
                self._has_exchanged = True

    def _exchange(self, pool: ThreadPoolExecutor, siblings: Siblings | None) -> None:
        """Exchanges reports with every sibling, and then settles the bids that were made before."""
        with self._lock:
            self._wake.clear()
            self._read_held()
            self._claims.is_listed = not siblings or siblings.is_listed
            bids = self._claims.bids
        list(pool.map(self._ask, siblings.urls if siblings else ()))
        with self._lock:
            self._claims.settle(bids, time.monotonic())
            self._has_exchanged = True

    def _ask(self, url: str) -> None:
        timeouts, retry_at_s = self._silent.get(url, (0, 0.0))
        if time.monotonic() < retry_at_s:
            return
        with self._lock:
            question = self._claims.question(url, self._is_serving(), time.monotonic())
        try:
            text = self._client.ask(
                url, f"/weights/{self.name}", question.model_dump_json().encode()
            )
            answer = Report.model_validate_json(text)
        except (SiblingFailed, ValidationError) as error:  # it may only be starting
            if isinstance(error, SiblingSilent):
                log.warning("a sibling is left out for now: %s", error)
                delay_s = _SILENT_BACKOFF.delay_s(timeouts + 1)
                self._silent[url] = timeouts + 1, time.monotonic() + delay_s
            with self._lock:
                self._claims.lose(url)
            return
        self._silent.pop(url, None)
        with self._lock:
            self._claims.hear(answer, url, time.monotonic())
