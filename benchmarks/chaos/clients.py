"""Runs closed-loop users, who check each answer, streamed or plain, against the expected ones."""

import asyncio
import json
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import aiohttp

from serve.api import sse

MAX_USERS = 48


class Question(NamedTuple):
    path: str
    body: str
    streams: bool


def make_questions(seed: int, model: str = "demo", count: int = 32) -> list[Question]:
    """Returns deterministic requests: half of them chats, and half of each kind streamed."""
    rng, result = random.Random(seed), []
    for index in range(count):
        text = f"Question {rng.random()}: où est 水?"
        fields: dict[str, Any] = {"model": model, "temperature": 0, "ignore_eos": True}
        fields["max_tokens"] = rng.randint(4, 24)
        if index % 2 == 0:
            path, fields["messages"] = "/v1/chat/completions", [{"role": "user", "content": text}]
        else:
            path, fields["prompt"] = "/v1/completions", text
        if streams := index % 4 < 2:
            fields |= {"stream": True, "stream_options": {"include_usage": True}}
        result.append(Question(path, json.dumps(fields), streams))
    return result


async def ask(session: aiohttp.ClientSession, url: str, question: Question) -> tuple[Any, ...]:
    """Returns an answer's text, finish reasons and usage. Raises unless it was complete."""
    async with session.post(url + question.path, data=question.body) as response:
        body = await response.read()
    data = list(sse.event_data(body)) if question.streams else [body, sse.DONE]
    if response.status != 200 or data[-1:] != [sse.DONE]:
        raise ValueError(f"status {response.status}, ending in {body[-300:]!r}")
    chunks = [json.loads(item) for item in data[:-1]]
    if len({chunk["id"] for chunk in chunks}) != 1:
        raise ValueError("the stream has several ids")
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    answer = "".join(map(_text, choices))
    # Cached tokens are left out, since they depend on what else was running.
    usage = chunks[-1]["usage"]["prompt_tokens"], chunks[-1]["usage"]["completion_tokens"]
    return answer, [c["finish_reason"] for c in choices if c["finish_reason"]], usage


def _text(choice: dict[str, Any]) -> str:
    message = choice.get("delta") or choice.get("message")
    return str(message["content"] if message else choice["text"])


def answers_of(url: str, questions: list[Question]) -> list[tuple[Any, ...]]:
    async def ask_all() -> list[tuple[Any, ...]]:
        async with aiohttp.ClientSession() as session:
            return [await ask(session, url, question) for question in questions]

    return asyncio.run(ask_all())


class Users:
    """Sends questions from a background thread. `active` is how many users ask at once."""

    def __init__(
        self, url: str, expected: dict[Question, list[tuple[Any, ...]]], seed: int
    ) -> None:
        """`expected` has each question's answer from each version of the weights."""
        self.active = MAX_USERS // 2
        self.requests = 0
        self.prompt_tokens = self.completion_tokens = 0
        self.failures: list[str] = []
        self._url, self._expected, self._seed = url, expected, seed
        self._stopping = False

    @contextmanager
    def asking(self) -> Iterator[None]:
        thread = threading.Thread(target=lambda: asyncio.run(self._run()), daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stopping = True
        thread.join()

    async def _run(self) -> None:
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=400)) as session:
            await asyncio.gather(*(self._user(session, index) for index in range(MAX_USERS)))

    async def _user(self, session: aiohttp.ClientSession, index: int) -> None:
        rng = random.Random(f"{self._seed}/{index}")
        while not self._stopping:
            if index >= self.active:
                await asyncio.sleep(0.1)
                continue
            question = rng.choice(list(self._expected))
            try:
                answer = await ask(session, self._url, question)
                self.prompt_tokens += answer[-1][0]
                self.completion_tokens += answer[-1][1]
                if answer not in self._expected[question]:
                    raise ValueError(f"{answer!r} is none of {self._expected[question]!r}")
            except Exception as error:
                self.failures.append(f"{type(error).__name__}: {error}")
                await asyncio.sleep(0.5)
            self.requests += 1
