"""Decides where one replica gets each range of a model. It does no I/O, and is given the time.

A range that no idle sibling holds must be *claimed* before it is read from the store, or from a
sibling that is serving requests. A replica *bids* for it, exchanges reports with every sibling, and
has the claim unless one of them holds the range, has claimed it, or bids with a higher rank.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from serve.protocol import ProtocolModel

_MAX_RANGES = 1 << 20
_MAX_BIDS = 16  # at a time, those that are won and not yet begun included
_MIN_BEGUN = 8
_READS_PER_SIBLING = 4
_MAX_FAILURES = 3  # after these, a sibling's process is not read from again
_MAX_PEERS = 256
_REPORT_VALID_S = 20
# Without progress for this long, the siblings try for themselves. Progress comes a chunk at a time,
# which takes tens of seconds when many connections share a slow link.
_CLAIMS_LAPSE_S = 45
_MAX_WAIT_S = 300  # without progress, after which the siblings' claims are ignored

Number = Annotated[int, Field(ge=0, lt=_MAX_RANGES)]  # a range's place in the model's list


class Report(ProtocolModel):
    """What a replica tells a sibling of one model, as a question or as the answer to one."""

    boot_id: str = Field(max_length=64)
    sequence: int  # a report that another has overtaken is ignored
    pulling: bool = False
    serving: bool = False  # it has requests, and so gives slowly
    claims: frozenset[Number] = frozenset()
    bids: frozenset[Number] = frozenset()
    # A question has a bit for each range that needs no mention, and its answer the others' CRC-32.
    known: str = Field("0", pattern="^[0-9a-f]+$", max_length=_MAX_RANGES // 4)
    held: dict[Number, int] = {}


class Holder(NamedTuple):
    """A sibling from which to read a range, and the checksum that it had from the store."""

    boot_id: str
    url: str
    crc32: int


@dataclass
class _Peer:
    report: Report
    heard_s: float
    url: str = ""  # empty if it has only asked us, and is not among the siblings that we ask
    held: dict[int, int] = field(default_factory=dict)
    known: int = 0  # a bit for each range that it has mentioned, those that we rejected included


class Claims:
    """One replica's part in the pull of one model. All who pull share `max_begun` claims."""

    def __init__(self, boot_id: str, max_begun: int) -> None:
        self.held: dict[int, int] = {}  # the CRC-32 of each range that this replica can give
        self.is_pulling = False
        self.is_listed = True  # or else no sibling asks it, so it leaves the claims to them
        self.progress_s = 0.0  # when its pull last received anything
        self._boot_id, self._max_begun = boot_id, max_begun
        self._sequence = self._held_bits = 0
        self._claimed_s = 0.0  # when it last went from no claims to some
        self._peers: dict[str, _Peer] = {}  # by boot id
        self._bids: set[int] = set()
        self._won: set[int] = set()  # claimed, and not yet begun
        self._begun: set[int] = set()
        self._reading: dict[int, str] = {}  # from whom
        self._suppliers: dict[int, str] = {}  # who was last asked for each range
        self._failures = Counter[str]()
        # `choose` is asked for every missing range in turn, so these two save it the peers' loop.
        self._mentioned: set[int] = set()  # the ranges that any sibling has held
        self._rivals = 0  # the siblings that may claim ranges

    @property
    def bids(self) -> frozenset[int]:
        return frozenset(self._bids)

    @property
    def has_bids(self) -> bool:
        return bool(self._bids)

    def stop_pulling(self) -> None:
        """Forgets the siblings, so that whatever is still asked for comes from the store."""
        self.is_pulling, self._peers, self._rivals = False, {}, 0

    def hold(self, held: dict[int, int | None]) -> None:
        """Takes in the ranges that are finished here, each with its CRC-32 if that is known."""
        verifiable = {number: crc32 for number, crc32 in held.items() if crc32 is not None}
        self._held_bits ^= _bits(self.held.keys() ^ verifiable.keys())
        self.held = verifiable
        for numbers in (self._bids, self._won, self._begun):
            numbers.difference_update(held)

    def question(self, url: str, serving: bool, now_s: float) -> Report:
        known = self._held_bits | next((p.known for p in self._peers.values() if p.url == url), 0)
        return self._report(serving, now_s).model_copy(update={"known": f"{known:x}"})

    def answer(self, question: Report, serving: bool, now_s: float) -> Report:
        """Takes in a sibling's report, and returns ours."""
        self.hear(question, "", now_s)
        news = reversed(f"{self._held_bits & ~int(question.known, 16):b}")
        held = {number: self.held[number] for number, bit in enumerate(news) if bit == "1"}
        return self._report(serving, now_s).model_copy(update={"held": held})

    def hear(self, report: Report, url: str, now_s: float) -> None:
        """Takes in a sibling's question, or its answer from `url`."""
        if not self.is_pulling or report.boot_id == self._boot_id:
            return
        if report.boot_id not in self._peers and len(self._peers) >= _MAX_PEERS:
            return
        peer = self._peers.setdefault(report.boot_id, _Peer(report, now_s))
        if url and peer.url != url:
            self.lose(url)  # another process had that address before it restarted
            peer.url = url
        peer.heard_s = now_s
        peer.held |= report.held
        peer.known |= _bits(report.held)
        if report.sequence > peer.report.sequence:
            peer.report = report
        self._mentioned.update(report.held)
        self._count_rivals()

    def lose(self, url: str) -> None:
        """Forgets a sibling that does not answer, which frees its claims."""
        self._peers = {id: peer for id, peer in self._peers.items() if peer.url != url}
        self._count_rivals()

    def settle(self, bids: frozenset[int], now_s: float) -> None:
        """Decides the bids that were made before an exchange with every sibling began."""
        self._peers = {
            id: peer for id, peer in self._peers.items() if now_s - peer.heard_s < _REPORT_VALID_S
        }
        self._count_rivals()
        for number in bids & self._bids:
            self._bids.remove(number)
            if not self._is_coming(number) and not self._holders(number, serving=False):
                self._take(number, now_s)

    def choose(self, number: int, now_s: float) -> Holder | Literal["store", "later"]:
        """Says where a free worker gets a range. After a `Holder`, call `end_read`."""
        if holders := self._holders(number, serving=False):
            self._won.discard(number)
            return self._begin_read(number, holders)
        if number not in self._won and number not in self._begun and not self._claim(number, now_s):
            return "later"
        limit = max(_MIN_BEGUN, self._max_begun // (self._rivals + 1))
        if self._rivals and number not in self._begun and len(self._begun) >= limit:
            return "later"
        holders = self._holders(number, serving=True)
        choice = self._begin_read(number, holders) if holders else "store"
        if choice != "later":
            self._won.discard(number)
            self._begun.add(number)
        return choice

    def end_read(self, number: int) -> None:
        self._reading.pop(number, None)

    def reject(self, number: int) -> None:
        """Notes that a sibling did not send a range, or sent other bytes."""
        self.end_read(number)
        self._begun.discard(number)
        if boot_id := self._suppliers.pop(number, ""):
            self._failures[boot_id] += 1
            if peer := self._peers.get(boot_id):
                peer.held.pop(number, None)
            self._count_rivals()

    def _claim(self, number: int, now_s: float) -> bool:
        """Claims a range at once if no sibling could want it too, and otherwise may bid for it."""
        if not self._rivals or now_s - self.progress_s > _MAX_WAIT_S:
            self._take(number, now_s)
            return True
        has_room = len(self._bids) + len(self._won) < _MAX_BIDS
        if self.is_listed and has_room and not self._is_coming(number):
            self._bids.add(number)
        return False

    def _count_rivals(self) -> None:
        self._rivals = sum(peer.report.pulling for peer in self._trusted())

    def _take(self, number: int, now_s: float) -> None:
        if not self._won and not self._begun:
            self._claimed_s = now_s
        self._bids.discard(number)
        self._won.add(number)

    def _is_coming(self, number: int) -> bool:
        """Returns whether a sibling that we can read from will get a range before us."""
        return any(
            number in report.claims
            or (
                number in report.bids
                and _rank(report.boot_id, number) > _rank(self._boot_id, number)
            )
            for report in (peer.report for peer in self._trusted())
        )

    def _trusted(self) -> list[_Peer]:
        return [
            peer for boot_id, peer in self._peers.items() if self._failures[boot_id] < _MAX_FAILURES
        ]

    def _holders(self, number: int, *, serving: bool) -> list[Holder]:
        if number not in self._mentioned:
            return []
        return [
            Holder(peer.report.boot_id, peer.url, peer.held[number])
            for peer in self._peers.values()
            if number in peer.held
            and peer.url
            and peer.report.serving == serving
            and self._failures[peer.report.boot_id] < _MAX_FAILURES
        ]

    def _begin_read(self, number: int, holders: list[Holder]) -> Holder | Literal["later"]:
        reads = Counter(self._reading.values())
        holder = min(
            holders, key=lambda h: (reads[h.boot_id], _rank(self._boot_id + h.boot_id, number))
        )
        if reads[holder.boot_id] >= _READS_PER_SIBLING:
            return "later"
        self._reading[number] = self._suppliers[number] = holder.boot_id
        return holder

    def _report(self, serving: bool, now_s: float) -> Report:
        self._sequence += 1
        moved_s = max(self.progress_s, self._claimed_s)
        is_moving = self.is_pulling and now_s - moved_s < _CLAIMS_LAPSE_S
        return Report(
            boot_id=self._boot_id,
            sequence=self._sequence,
            pulling=self.is_pulling and self.is_listed,
            serving=serving,
            claims=frozenset(self._won | self._begun if is_moving else ()),
            bids=self.bids if self.is_pulling else frozenset(),
        )


def _bits(numbers: Iterable[int]) -> int:
    return sum(1 << number for number in numbers)


def _rank(boot_id: str, number: int) -> bytes:
    """Orders the replicas differently for each range."""
    return hashlib.blake2b(f"{number} {boot_id}".encode(), digest_size=8).digest()
