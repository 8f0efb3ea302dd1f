"""Runs clients that keep streams open while a test disturbs the server."""

import threading
import time
from contextlib import contextmanager

from tests.testbed.product import events

_JOIN_TIMEOUT_S = 300


class StreamResults:
    """The text of each answer that `steady_streams` has had so far, and each exception."""

    def __init__(self):
        self.answers, self.failures = [], []


@contextmanager
def steady_streams(client, count, model, max_tokens=40, **options):
    """Runs `count` users of the `openai` client, who ask again as soon as they are answered."""
    results, stop = StreamResults(), threading.Event()

    def user():
        while not stop.wait(0.5 if results.failures else 0):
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
                texts = [chunk.choices[0].delta.content or "" for chunk in chunks]
                results.answers.append("".join(texts))
            except Exception as error:
                results.failures.append(error)

    users = [threading.Thread(target=user, daemon=True) for _ in range(count)]
    for thread in users:
        thread.start()
    try:
        yield results
    finally:
        stop.set()
    deadline_s = time.monotonic() + _JOIN_TIMEOUT_S
    for thread in users:
        thread.join(deadline_s - time.monotonic())
        assert not thread.is_alive(), f"waited {_JOIN_TIMEOUT_S} s for the last streams to end"


@contextmanager
def open_stream(http, model="demo", max_tokens=100_000, **fields):
    """Starts a completion, reads its first event, and yields an iterator over the others."""
    body = {"model": model, "prompt": "Count: 1, 2,", "max_tokens": max_tokens, "stream": True}
    with http.stream("POST", "/v1/completions", json=body | fields) as response:
        assert response.status_code == 200, response.read()
        stream = events(response)
        assert "choices" in next(stream)
        yield stream


def assert_finished(stream):
    """Reads a stream of `open_stream` to its end, which must be at `max_tokens`."""
    *_, last, done = stream
    assert done == "[DONE]"
    assert last["choices"][0]["finish_reason"] == "length"
