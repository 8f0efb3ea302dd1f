import asyncio
from contextlib import asynccontextmanager, closing

import pytest

from autoscaler.asker import Asker
from autoscaler.jitter import next_due_s, pause_s

HANG_UP = None


def ok(body):
    return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body)


@asynccontextmanager
async def answering(*answers):
    """An asker, and the connections that it has opened."""
    script, connections = iter(answers), []

    async def serve(reader, writer):
        connections.append(writer)
        with closing(writer):
            while await reader.read(1000) and (answer := next(script)) is not HANG_UP:
                writer.write(answer)

    async with await asyncio.start_server(serve, "127.0.0.1") as server:
        with closing(Asker(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/s")) as asker:
            yield asker, connections


async def test_a_connection_is_used_again_until_the_server_closes_it():
    async with answering(ok(b"a"), ok(b"b"), HANG_UP, ok(b"c")) as (asker, connections):
        assert [await asker.get() for _ in range(3)] == [b"a", b"b", b"c"]
        assert len(connections) == 2


@pytest.mark.parametrize(
    "bad",
    [HANG_UP, ok(b"a").replace(b"200", b"503"), b"HTTP/1.1 200 OK\r\n\r\n", b"x" * 100_000],
    ids=["nothing", "an error", "no length", "no end"],
)
async def test_a_bad_answer_is_an_error_and_spoils_no_other(bad):
    async with answering(bad, ok(b"b")) as (asker, _):
        with pytest.raises(OSError, match=r"."):
            await asker.get()
        assert await asker.get() == b"b"


async def test_a_late_answer_is_not_taken_for_the_next():
    async with answering(ok(b"a"), ok(b"late")[:-2], ok(b"b")) as (asker, connections):
        await asker.get()
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asker.get(), 0.05)
        assert await asker.get() == b"b"
        assert len(connections) == 2


def test_turns_fall_on_whole_seconds_and_an_early_timer_gets_no_second_one():
    assert {next_due_s(f"n/{number}", 20, 100.5) for number in range(500)} == set(range(101, 121))
    assert pause_s("any", 1, 99.999) == pytest.approx(1.001)
