"""Clients that keep streams open."""

import threading
from contextlib import contextmanager

from tests.testbed.product import events


class Streams:
    def __init__(self):
        self.answers, self.failures = [], []


@contextmanager
def steady_streams(client, count, model, max_tokens=40, **options):
    """`count` users of the `openai` client, each asking again as soon as it has its answer."""
    streams, stop = Streams(), threading.Event()

    def user():
        while not stop.wait(0.5 if streams.failures else 0):
            try:
                chunks = list(
                    client.chat.completions.create(
                        model=model,
                        messages=[{"role": "user", "content": "Tell me a long story."}],
                        max_tokens=max_tokens,
                        stream=True,
                        **options,
                    )
                )
                assert chunks[-1].choices[0].finish_reason, "the stream was cut"
                streams.answers.append("".join(c.choices[0].delta.content or "" for c in chunks))
            except Exception as error:
                streams.failures.append(error)

    users = [threading.Thread(target=user, daemon=True) for _ in range(count)]
    for thread in users:
        thread.start()
    try:
        yield streams
    finally:
        stop.set()
    for thread in users:
        thread.join()


@contextmanager
def open_stream(http, model="demo", max_tokens=100_000, **fields):
    """A completion whose first event has arrived. Yields an iterator over the rest."""
    body = {"model": model, "prompt": "Count: 1, 2,", "max_tokens": max_tokens, "stream": True}
    with http.stream("POST", "/v1/completions", json=body | fields) as response:
        assert response.status_code == 200, response.read()
        rest = events(response)
        assert "choices" in next(rest)
        yield rest


def assert_finished(rest):
    *_, last, done = rest
    assert done == "[DONE]"
    assert last["choices"][0]["finish_reason"] == "length"
