"""Writes generated pieces as OpenAI's objects, whole or as a stream."""

import time
import uuid
from typing import Any

import orjson

from serve.engines.native.model import LanguageModel
from serve.engines.native.request import ChatRequest, CompletionRequest
from serve.engines.native.sequence import Piece, Sequence
from serve.protocol import DeliveredOutput

Json = dict[str, Any]
_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


class Answer:
    def __init__(
        self,
        request: ChatRequest | CompletionRequest,
        sequences: list[Sequence],
        model: LanguageModel,
        served_name: str,
        fingerprint: str,
    ) -> None:
        self._request, self._model = request, model
        self._chat = isinstance(request, ChatRequest)
        self._head = {
            "id": f"{'chatcmpl' if self._chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": self._object(),
            "created": int(time.time()),
            "model": served_name,
            "system_fingerprint": fingerprint,
        }
        self._with_logprobs = sequences[0].sampling.top_logprobs is not None
        self._prompt_tokens = sum(s.prompt_length for s in sequences[:: request.n])
        self._completion_tokens = 0
        self._unsent: list[list[Piece]] = [[] for _ in sequences]
        self._sent_characters: dict[int, int] = {}  # of the choices that have begun
        self._with_ids = False
        self.unfinished = len(sequences)

    def make_resumable(self, delivered: DeliveredOutput | None) -> None:
        """Events get their token ids, and follow what another replica has sent, if any did."""
        self._with_ids = self._request.stream
        if delivered and delivered.token_ids:
            self._completion_tokens = len(delivered.token_ids)
            self._sent_characters[0] = len(delivered.text) - len(self._echo(0))

    def add(self, piece: Piece) -> None:
        self._unsent[piece.choice].append(piece)
        self._completion_tokens += 1
        self.unfinished -= piece.finish_reason is not None

    def whole(self) -> bytes:
        choices = [self._choice(index) for index in range(len(self._unsent))]
        return orjson.dumps(self._head | {"choices": choices, "usage": self._usage()})

    def events(self, piece: Piece) -> bytes:
        """What a stream can send now that `piece` has been added."""
        options = self._request.stream_options
        events = []
        if piece.text or piece.finish_reason:
            event = self._head | {"choices": [self._choice(piece.choice)]}
            if options.include_usage:
                event["usage"] = self._usage() if options.continuous_usage_stats else None
            events.append(orjson.dumps(event))
        if not self.unfinished:
            if options.include_usage:
                events.append(orjson.dumps(self._head | {"choices": [], "usage": self._usage()}))
            events.append(b"[DONE]")
        return b"".join(b"data: %b\n\n" % event for event in events)

    def _object(self) -> str:
        if not self._chat:
            return "text_completion"
        return "chat.completion.chunk" if self._request.stream else "chat.completion"

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }

    def _choice(self, index: int) -> Json:
        pieces, self._unsent[index] = self._unsent[index], []
        first = index not in self._sent_characters
        offset = self._sent_characters.get(index, 0)
        text = "".join(piece.text for piece in pieces)
        self._sent_characters[index] = offset + len(text)
        choice: Json = {"index": index, "logprobs": None, "finish_reason": pieces[-1].finish_reason}
        if self._chat:
            message = {"role": "assistant", "content": text} if first else {"content": text}
            choice["delta" if self._request.stream else "message"] = message
        else:
            choice["text"] = (self._echo(index) if first else "") + text
        if self._with_ids:
            choice["token_ids"] = [piece.token.id for piece in pieces]
        if self._with_logprobs:
            logprobs = self._chat_logprobs(pieces) if self._chat else self._logprobs(pieces, offset)
            choice["logprobs"] = logprobs
        return choice

    def _echo(self, index: int) -> str:
        if not (isinstance(self._request, CompletionRequest) and self._request.echo):
            return ""
        prompt = self._request.prompt[index // self._request.n]
        return prompt if isinstance(prompt, str) else self._model.decode(prompt)

    def _entry(self, token: int, logprob: float) -> Json:
        spelling = self._model.spell(token)
        return {
            "token": spelling.decode(errors="backslashreplace"),
            "logprob": max(logprob, _LOWEST_LOGPROB),
            "bytes": list(spelling),
        }

    def _chat_logprobs(self, pieces: list[Piece]) -> Json:
        return {
            "content": [
                self._entry(token.id, token.logprob)
                | {"top_logprobs": [self._entry(*other) for other in token.alternatives]}
                for token in (piece.token for piece in pieces)
            ]
        }

    def _logprobs(self, pieces: list[Piece], offset: int) -> Json:
        entries = self._chat_logprobs(pieces)["content"]
        offsets = []
        for piece in pieces:
            offsets.append(offset)
            offset += len(piece.text)
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {other["token"]: other["logprob"] for other in [*entry["top_logprobs"], entry]}
                for entry in entries
            ],
            "text_offset": offsets,
        }
