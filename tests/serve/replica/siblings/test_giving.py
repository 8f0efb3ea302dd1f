"""Tests the siblings' server and client over a socket: compile caches, bad answers and pacing."""

import http.client
import json
import os
from contextlib import contextmanager

import pytest

from serve.engines.compile_cache import CompileCache
from serve.replica.siblings import pacer
from serve.replica.siblings.client import KEY_HEADER, SiblingClient, SiblingFailed
from serve.replica.siblings.compiled import OfferedCache, take_cache
from serve.replica.siblings.pacer import Pacer
from serve.replica.siblings.server import FilePart, SiblingServer

IDLE = Pacer(1, lambda: False)


@contextmanager
def sibling(respond):
    client = SiblingClient()
    client.key = "key"
    with SiblingServer(("127.0.0.1", 0), "key", respond, IDLE) as server:
        yield client, f"http://127.0.0.1:{server.server_address[1]}"
        client.close_idle()
        server.shutdown()


def cache_with(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return CompileCache("k", {"compiled": folder})


def contents(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


def test_an_entry_arrives_whole_or_not_at_all_and_replaces_nothing(tmp_path):
    theirs = {"good/a": "1", "good/empty": "", "bad/a": "2", "bad/b": "3", "mine/a": "4"}
    given = cache_with(tmp_path / "giver", theirs)
    (tmp_path / "secret").write_text("not part of the cache")
    (tmp_path / "giver/good/link").symlink_to(tmp_path / "secret")
    os.utime(tmp_path / "giver/good/a", (5, 5))
    offered = OfferedCache(given, IDLE)
    (tmp_path / "giver/bad/b").write_text("X")
    mine = cache_with(tmp_path / "taker", {"mine/b": "5"})
    with sibling(lambda path, body: offered.open_file(int(path[-1]))) as (client, url):
        assert take_cache(mine, client, url, offered.index) == 1
    assert contents(tmp_path / "taker") == {"good/a": "1", "good/empty": "", "mine/b": "5"}
    assert (tmp_path / "taker/good/a").stat().st_mtime == 5


@pytest.mark.parametrize(
    "change", [{"path": "../x"}, {"path": "/x"}, {"path": "a/../../x"}, {"size": 1 << 40}]
)
def test_an_index_that_leads_out_of_the_cache_or_is_too_large_is_refused(tmp_path, change):
    file = {"folder": "compiled", "path": "x", "size": 0, "sha256": "", "mtime_ns": 0} | change
    with pytest.raises(ValueError, match=r"leads out|less than or equal"):
        take_cache(cache_with(tmp_path, {}), SiblingClient(), "", json.dumps([file]).encode())


def test_an_answer_of_the_wrong_length_or_a_missing_file_fails_the_read(tmp_path):
    (tmp_path / "short").write_bytes(b"12345")

    def respond(path, body):
        return FilePart((tmp_path / path[0]).open("rb"), 0, 10)

    with sibling(respond) as (client, url):
        for path, size, cause in (
            ("/short", 10, "stopped 5 bytes early"),
            ("/short", 7, "would send 10 bytes for 7"),
            ("/gone", 10, "answered 404"),
        ):
            with pytest.raises(SiblingFailed, match=cause):
                list(client.read(url, path, size))
        connection = http.client.HTTPConnection(url.removeprefix("http://"))
        connection.request("GET", "/", headers={KEY_HEADER: "key", "content-length": "9" * 20})
        assert connection.getresponse().status == 413
        connection.close()


def test_giving_takes_its_share_of_the_cpu_while_serving_and_all_of_it_when_idle(monkeypatch):
    class Clock:
        now_s = cpu_s = 0.0

        def monotonic(self):
            return self.now_s

        def thread_time(self):
            return self.cpu_s

        def sleep(self, seconds):
            self.now_s += seconds

    for is_serving, expected_s in ((True, 2.5), (False, 0.1)):
        monkeypatch.setattr(pacer, "time", clock := Clock())
        limit = Pacer(0.04, lambda: is_serving)  # noqa: B023
        for _ in range(100):
            with limit.step():
                clock.now_s, clock.cpu_s = clock.now_s + 0.001, clock.cpu_s + 0.001
        assert clock.now_s == pytest.approx(expected_s)
