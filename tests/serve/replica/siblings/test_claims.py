"""Tests who gets each range from where, with the siblings' messages in any order."""

import random
from collections import Counter

import pytest

from serve.replica.siblings.claims import Claims, Holder, Report

RANGES = 40


def pulling(name, listed=True):
    claims = Claims(name, max_begun=16)
    claims.is_pulling, claims.is_listed = True, listed
    return claims


def full(name):
    claims = Claims(name, max_begun=16)
    claims.hold(dict.fromkeys(range(RANGES), 7))
    return claims


def exchange(asker, others, now_s=0, serving=()):
    bids = asker.bids
    for url, other in others.items():
        answer = other.answer(asker.question(url, False, now_s), url in serving, now_s)
        asker.hear(answer, url, now_s)
    asker.settle(bids, now_s)


def run_swarm(seed, count, giver=None, dies_at=None):
    """Interleaves every message and every read at random. Returns the reads and the lost claims."""
    rng, reads, lost = random.Random(seed), Counter(), set()
    alive, fetching = ({"giver": giver} if giver else {}), {}
    urls = [*alive, *map(str, range(count))]

    def exchanges(name, me, introduced):
        while True:
            bids = me.bids
            for url in rng.sample(urls, len(urls)):
                question = me.question(url, False, 0)
                yield
                if url not in alive:
                    me.lose(url)
                elif url != name:
                    answer = alive[url].answer(question, url == "giver", 0)
                    yield
                    me.hear(answer, url, 0)
            me.settle(bids, 0)
            introduced.append(True)

    def replica(name):
        for _ in range(rng.randrange(200)):
            yield
        me = alive[name] = pulling(name)
        introduced, missing, mine = [], list(range(RANGES)), fetching.setdefault(name, {})
        rounds = exchanges(name, me, introduced)
        while missing or mine:
            yield next(rounds)
            if introduced and missing and (choice := me.choose(missing[0], 0)) != "later":
                mine[missing.pop(0)] = choice
                reads[choice if choice == "store" else choice.url] += 1
            missing = missing[1:] + missing[:1]
            if mine and rng.random() < 0.1:
                number = rng.choice(list(mine))
                if (source := mine.pop(number)) != "store" and source.url not in alive:
                    me.reject(number)
                    missing.append(number)
                else:
                    assert source == "store" or number in alive[source.url].held
                    me.end_read(number)
                    me.hold(me.held | {number: 7})
        me.stop_pulling()

    running = {str(n): replica(str(n)) for n in range(count)}
    for step in range(50_000):
        if not running:
            return reads, lost
        if step == dies_at and "0" in alive:
            lost = {*fetching["0"], *alive.pop("0").held}
            running.pop("0", None)
            continue
        name = rng.choice(list(running))
        if next(running[name], "done") == "done":
            del running[name]
    raise AssertionError("the pull never ended")


@pytest.mark.parametrize("seed", range(8))
def test_each_range_is_read_from_the_store_once(seed):
    reads, _ = run_swarm(seed, 6)
    assert (reads["store"], reads.total()) == (RANGES, 6 * RANGES)


@pytest.mark.parametrize("seed", range(4))
def test_a_serving_sibling_gives_one_copy_and_the_store_none(seed):
    reads, _ = run_swarm(seed, 5, giver=full("giver"))
    assert (reads["giver"], reads["store"]) == (RANGES, 0)


@pytest.mark.parametrize("seed", range(6))
def test_a_sibling_that_dies_costs_only_its_own_ranges(seed):
    reads, lost = run_swarm(seed, 4, dies_at=900)
    assert lost
    assert RANGES <= reads["store"] <= RANGES + len(lost)


def test_a_replica_that_no_sibling_asks_leaves_the_store_to_them():
    outsider, listed = pulling("outsider", listed=False), pulling("listed")
    for _ in range(2):
        exchange(outsider, {"listed": listed})
        assert outsider.choose(0, 0) == "later"
    assert listed.choose(0, 0) == "store"


def test_the_claims_of_a_sibling_that_gets_nowhere_lapse():
    stuck, other = pulling("stuck"), pulling("other")
    assert stuck.choose(0, 0) == "store"
    for now_s, expected in ((1, "later"), (44, "later"), (46, "store")):
        for _ in range(2):
            exchange(other, {"stuck": stuck}, now_s)
            choice = other.choose(0, now_s)
        assert choice == expected


def test_a_sibling_that_claims_for_ever_is_given_up_on():
    me = pulling("me")
    me.hear(Report(boot_id="x", sequence=1, pulling=True, claims={0}), "x", 299)
    assert [me.choose(0, now_s) for now_s in (299, 301)] == ["later", "store"]


def test_a_sibling_gets_few_reads_at_once_and_none_after_three_failures():
    me = pulling("me")
    exchange(me, {"a": full("a")})
    assert [me.choose(n, 0) for n in range(5)] == [Holder("a", "a", 7)] * 4 + ["later"]
    me.reject(0)
    exchange(me, {"a": full("a")})
    assert [me.choose(n, 0) for n in (0, 4)] == ["store", Holder("a", "a", 7)]
    me.reject(1)
    me.reject(2)
    assert me.choose(5, 0) == "store"


def test_a_range_without_a_checksum_is_not_offered():
    giver = Claims("giver", 16)
    giver.hold({0: None, 1: 5})
    assert giver.answer(pulling("me").question("giver", False, 0), False, 0).held == {1: 5}
