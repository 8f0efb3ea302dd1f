"""Users who ask again as soon as they have an answer, and check each one."""

import asyncio
import json
import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import aiohttp

MOST_USERS = 24


class Question(NamedTuple):
    path: str
    body: str


def questions(seed: int, count: int = 16) -> list[Question]:
    dice, made = random.Random(seed), []
    for index in range(count):
        text = f"Question {dice.random()}: où est 水?"
        chat = {"messages": [{"role": "user", "content": text}]}
        path, prompt = [("/v1/chat/completions", chat), ("/v1/completions", {"prompt": text})][
            index % 2
        ]
        fields = {
            "model": "demo",
            "temperature": 0,
            "ignore_eos": True,
            "max_tokens": dice.randint(20, 80),
        }
        stream = {"stream": True, "stream_options": {"include_usage": True}}
        made.append(Question(path, json.dumps(prompt | fields | stream)))
    return made


async def ask(session: aiohttp.ClientSession, url: str, question: Question) -> tuple[Any, ...]:
    """The text, the finish reasons and the usage. Raises unless the stream was one whole answer."""
    async with session.post(url + question.path, data=question.body) as response:
        text = await response.text()
    data = [line[6:] for line in text.split("\n") if line.startswith("data: ")]
    if data[-1:] != ["[DONE]"]:
        raise ValueError(f"status {response.status}, ending in {text[-300:]!r}")
    chunks = [json.loads(item) for item in data[:-1]]
    if len({chunk["id"] for chunk in chunks}) != 1:
        raise ValueError("the stream has several ids")
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    answer = "".join(c["text"] if "text" in c else c["delta"]["content"] for c in choices)
    return answer, [c["finish_reason"] for c in choices if c["finish_reason"]], chunks[-1]["usage"]


def answers_of(url: str, asked: list[Question]) -> list[tuple[Any, ...]]:
    async def one_by_one() -> list[tuple[Any, ...]]:
        async with aiohttp.ClientSession() as session:
            return [await ask(session, url, question) for question in asked]

    return asyncio.run(one_by_one())


class Users:
    def __init__(self, url: str, right: dict[Question, list[tuple[Any, ...]]], seed: int) -> None:
        """`right` has each question's answer from each revision."""
        self.active = MOST_USERS // 2
        self.streams = 0
        self.failures: list[str] = []
        self._url, self._right, self._seed = url, right, seed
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
            await asyncio.gather(*(self._user(session, index) for index in range(MOST_USERS)))

    async def _user(self, session: aiohttp.ClientSession, index: int) -> None:
        dice = random.Random(f"{self._seed}/{index}")
        while not self._stopping:
            if index >= self.active:
                await asyncio.sleep(0.1)
                continue
            question = dice.choice(list(self._right))
            try:
                if (answer := await ask(session, self._url, question)) not in self._right[question]:
                    raise ValueError(f"{answer!r} is none of {self._right[question]!r}")
            except Exception as error:
                self.failures.append(f"{type(error).__name__}: {error}")
                await asyncio.sleep(0.5)
            self.streams += 1
