"""Sends one streamed request to an OpenAI-compatible server, and times it."""

import asyncio
import random
import time
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import aiohttp
import orjson

from loadtest.results import Outcome
from loadtest.workload import BLOCK_TOKENS, ScheduledRequest

_LONGEST_LINE_BYTES = 1 << 20
_NOT_A_STREAM = "the stream is not OpenAI's"
# Each is one token in the common vocabularies, so a prompt has about as many tokens as words.
_WORDS = "the of and to in is was for on as with by at from that it this are be or an not".split()  # noqa: SIM905


@dataclass(frozen=True)
class Target:
    url: str  # up to, and without, /v1
    model: str
    chat: bool = True
    ignore_eos: bool = True
    api_key: str = ""
    timeout_s: float = 600

    def session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
            timeout=aiohttp.ClientTimeout(total=None),
            headers={"authorization": f"Bearer {self.api_key}"} if self.api_key else {},
        )


@lru_cache(maxsize=4096)
def _block(id: int) -> list[str]:
    return random.Random(id).choices(_WORDS, k=BLOCK_TOKENS)


def prompt_for(request: ScheduledRequest, seed: str) -> str:
    """Prompts share exactly the prefixes that their blocks say, so caches hit as in the trace."""
    words = [word for id in request.blocks for word in _block(id)][: request.prompt_tokens]
    return " ".join(
        words + random.Random(seed).choices(_WORDS, k=request.prompt_tokens - len(words))
    )


class _Reply:
    def __init__(self) -> None:
        self.first_token_at_s: float | None = None
        self.chunks = 0
        self.usage: dict[str, int] = {}
        self.finished = False

    async def read(self, response: aiohttp.ClientResponse) -> str:
        """The failure, if any."""
        unfinished = b""
        while chunk := await response.content.readany():
            *lines, unfinished = (unfinished + chunk).split(b"\n")
            if len(unfinished) > _LONGEST_LINE_BYTES:
                return _NOT_A_STREAM
            for data in (line[5:].strip() for line in lines if line.startswith(b"data:")):
                if data != b"[DONE]" and (failure := self._add(orjson.loads(data))):
                    return failure
        if self.finished:
            return ""
        whole = response.content_type in ("application/json", "text/html") and not self.chunks
        return _NOT_A_STREAM if whole else "the stream ended early"

    def _add(self, event: dict[str, Any]) -> str:
        if event.get("error"):
            return f"error event: {_message(event)}"
        counts = (event.get("usage") or {}).items()
        self.usage |= {name: count for name, count in counts if isinstance(count, int)}
        for choice in event.get("choices") or ():
            delta = choice.get("delta") or {}
            ended = bool(choice.get("finish_reason"))
            said = any(delta.get(name) for name in ("content", "reasoning", "reasoning_content"))
            if said or choice.get("text"):
                self.chunks += 1
            if self.first_token_at_s is None and (self.chunks or ended):
                self.first_token_at_s = time.monotonic()
            self.finished |= ended
        return ""


async def send(
    session: aiohttp.ClientSession,
    target: Target,
    request: ScheduledRequest,
    zero_s: float,
    seed: str,
) -> Outcome:
    """`zero_s` is the monotonic time from which the schedule counts."""
    prompt, due_s = prompt_for(request, seed), zero_s + request.at_s
    body = {
        "model": target.model,
        **(
            {"messages": [{"role": "user", "content": prompt}]}
            if target.chat
            else {"prompt": prompt}
        ),
        "max_tokens": request.output_tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
        **({"ignore_eos": True} if target.ignore_eos else {}),
    }
    url = f"{target.url}/v1/{'chat/' * target.chat}completions"
    reply, lag_s = _Reply(), max(0.0, time.monotonic() - due_s)
    try:
        async with asyncio.timeout(target.timeout_s), session.post(url, json=body) as response:
            if response.status == 200:
                failure = await reply.read(response)
            else:
                failure = f"HTTP {response.status}: {_message(await response.content.read(4096))}"
    except TimeoutError:
        failure = "timed out"
    except aiohttp.ClientConnectorError as error:
        failure = f"no connection: {error.os_error.strerror}".partition(" (")[0]
    except (aiohttp.ClientError, OSError):
        failure = "the stream ended early"
    except (ValueError, AttributeError, TypeError):
        failure = _NOT_A_STREAM
    return Outcome(
        at_s=request.at_s,
        prompt_tokens=reply.usage.get("prompt_tokens") or request.prompt_tokens,
        output_tokens=reply.usage.get("completion_tokens") or reply.chunks,
        first_token_s=reply.first_token_at_s and reply.first_token_at_s - due_s,
        total_s=time.monotonic() - due_s,
        failure=failure,
        lag_s=lag_s,
    )


def _message(body: Any) -> str:
    """Without its numbers, so that failures of one cause are counted together."""
    try:
        error = (orjson.loads(body) if isinstance(body, bytes) else body)["error"]
        text = str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, LookupError, TypeError):
        text = body.decode(errors="replace") if isinstance(body, bytes) else str(body)
    return " ".join("N" if word.strip(".,").isdigit() else word for word in text.split())[:160]
