"""Tests a download whose ranges may come from a supplier, and what the cache offers to one."""

import hashlib
import zlib

import pytest

from headrace_core.errors import HeadraceError
from serve.weights import ranges
from serve.weights.cache import WeightCache
from serve.weights.fetch import model_weights
from serve.weights.supplier import Advice, Offer
from tests.serve.weights.test_s3 import contents, ignore_progress

pytestmark = pytest.mark.heavy

DATA = bytes(range(40))


class Supplier:
    """Answers with `answer(part)`, and records what is rejected."""

    def __init__(self, answer):
        self.offer, self.rejected = answer, []

    def reject(self, part, reason):
        self.rejected.append(part.start)


def offer(data, crc32=None):
    return Offer((piece for piece in (data[:3], data[3:])), crc32)


def true_offer(part):
    data = DATA[part.start : part.end]
    return offer(data, zlib.crc32(data))


@pytest.fixture
def fetch(stub, monkeypatch):
    monkeypatch.setattr(ranges, "RANGE_BYTES", 10)
    stub.objects = {"a": DATA}

    def fetch(supplier_for):
        with model_weights(
            stub.URI, ignore_progress, lambda *_: None, supplier_for=supplier_for
        ) as weights:
            assert contents(weights.folder) == stub.objects
            return weights

    return fetch


def test_supplied_bytes_are_checked_by_the_strongest_hash(stub, fetch):
    stub.headers = {
        "x-amz-meta-headrace-crc32": f"{zlib.crc32(DATA):08x}",
        "x-amz-meta-headrace-sha256": hashlib.sha256(DATA).hexdigest(),
    }
    assert fetch(lambda *_: Supplier(true_offer)).checks == {"a": "sha256"}
    assert stub.reads == []


def test_a_range_can_be_put_off_until_the_others_are_held(stub, fetch):
    cache, seen = WeightCache.from_environment(), {}

    def supplier_for(digest, files):
        def answer(part):
            if part.start:
                return Advice.ORIGIN
            if len(held := cache.held_ranges(digest, files)) < 3:
                return Advice.LATER
            with cache.open_file(digest, part.file) as file:
                seen.update(held=held, data=file.read()[10:])
            return true_offer(part)

        return Supplier(answer)

    weights = fetch(supplier_for)
    assert seen["data"] == DATA[10:] and len(stub.reads) == 3
    assert list(seen["held"].values()) == [zlib.crc32(DATA[at : at + 10]) for at in (10, 20, 30)]
    assert len(cache.held_ranges(weights.digest, weights.files)) == 4


def dying():
    yield b"12"
    raise HeadraceError("it went away")


@pytest.mark.parametrize(
    "bad_offer",
    [
        lambda: Offer(dying(), None),
        lambda: offer(b"short"),
        lambda: offer(bytes(11)),
        lambda: offer(bytes(10), zlib.crc32(DATA[10:20])),
    ],
)
def test_a_failed_offer_costs_only_its_range(stub, fetch, bad_offer):
    supplier = Supplier(lambda part: bad_offer() if part.start == 10 else true_offer(part))
    fetch(lambda *_: supplier)
    assert (supplier.rejected, stub.reads) == ([10, 10, 10], ["a"])


def test_bytes_that_fail_the_store_s_hash_are_replaced_from_the_store(stub, fetch):
    forged = bytes(10)
    supplier = Supplier(
        lambda part: offer(forged, zlib.crc32(forged)) if part.start == 10 else Advice.ORIGIN
    )
    fetch(lambda *_: supplier)
    assert (supplier.rejected, len(stub.reads)) == ([10], 4)
