"""Formats generated tokens as an OpenAI response: one JSON object, or a stream of chunks."""

import time
import uuid

import orjson

from serve.api.sse import DONE, encode_event
from serve.engines.native.batcher import TokenOutput
from serve.engines.native.model import LanguageModel, ToolCall
from serve.engines.native.request import ChatRequest, CompletionRequest, Tool
from serve.engines.native.schedule import Sequence
from serve.engines.native.validation import Json
from serve.protocol import DeliveredOutput

_MIN_LOGPROB = -9999.0  # what OpenAI sends for minus infinity, which JSON lacks


class ResponseBuilder:
    """Collects the outputs of one request, and renders them as its body or its events."""

    def __init__(
        self,
        request: ChatRequest | CompletionRequest,
        sequences: list[Sequence],
        model: LanguageModel,
        served_name: str,
        fingerprint: str,
    ) -> None:
        self._request = request
        self._sequences = sequences
        self._model = model
        self._is_chat = isinstance(request, ChatRequest)
        id_prefix = "chatcmpl" if self._is_chat else "cmpl"
        self._common_fields = {
            "id": f"{id_prefix}-{uuid.uuid4().hex}",
            "object": self._object_type(),
            "created": int(time.time()),
            "model": served_name,
            "system_fingerprint": fingerprint,
        }
        self._with_logprobs = sequences[0].sampling.top_logprobs is not None
        self._with_token_ids = False
        # Each prompt has `n` sequences in a row, and is counted once.
        self._prompt_tokens = sum(s.num_prompt_tokens for s in sequences[:: request.n])
        self._completion_tokens = 0
        self._cached_tokens: dict[int, int] = {}  # by choice, as of its first token
        self._sent_calls = [0] * len(sequences)  # by choice
        self._unsent: list[list[TokenOutput]] = [[] for _ in sequences]  # by choice
        self._sent_characters: dict[int, int] = {}  # by choice, once its first chunk is sent
        self._unfinished_choices = len(sequences)

    @property
    def finished(self) -> bool:
        return self._unfinished_choices == 0

    def make_resumable(self, delivered: DeliveredOutput | None) -> None:
        """Adds token ids to the chunks, and continues after what another replica has delivered."""
        self._with_token_ids = self._request.stream
        if delivered and delivered.token_ids:
            self._completion_tokens = len(delivered.token_ids)
            self._sent_characters[0] = len(delivered.text) - len(self._echoed_prompt(0))

    def add(self, output: TokenOutput) -> None:
        index = output.choice_index
        self._unsent[index].append(output)
        if index % self._request.n == 0:
            self._cached_tokens.setdefault(index, self._sequences[index].num_cached_prompt_tokens)
        self._completion_tokens += 1
        if output.finish_reason:
            self._unfinished_choices -= 1

    def body(self) -> bytes:
        """Returns the finished response of a request that does not stream."""
        choices = [self._flush_choice(index) for index in range(len(self._unsent))]
        return orjson.dumps(
            self._common_fields | {"choices": choices, "usage": self._final_usage()}
        )

    def events(self, output: TokenOutput) -> bytes:
        """Returns the events that a stream can send now that `output` has been added, if any."""
        options = self._request.stream_options
        events = b""
        if output.text or output.finish_reason:
            chunk = self._common_fields | {"choices": [self._flush_choice(output.choice_index)]}
            if options.include_usage:
                chunk["usage"] = self._usage() if options.continuous_usage_stats else None
            events += encode_event(orjson.dumps(chunk))
        if self.finished:
            if options.include_usage:
                usage_chunk = self._common_fields | {"choices": [], "usage": self._final_usage()}
                events += encode_event(orjson.dumps(usage_chunk))
            events += encode_event(DONE)
        return events

    def _object_type(self) -> str:
        if not self._is_chat:
            return "text_completion"
        return "chat.completion.chunk" if self._request.stream else "chat.completion"

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }

    def _final_usage(self) -> Json:
        details = {"cached_tokens": sum(self._cached_tokens.values())}
        return self._usage() | {"prompt_tokens_details": details}

    def _flush_choice(self, index: int) -> Json:
        """Renders a choice's unsent outputs, and marks them as sent."""
        outputs, self._unsent[index] = self._unsent[index], []
        is_first = index not in self._sent_characters
        offset = self._sent_characters.get(index, 0)
        text = "".join(output.text for output in outputs)
        self._sent_characters[index] = offset + len(text)

        finish_reason = outputs[-1].finish_reason
        choice: Json = {"index": index, "logprobs": None, "finish_reason": finish_reason}
        if self._is_chat:
            message = self._message(index, outputs)
            message = {"role": "assistant"} | message if is_first else message
            choice["delta" if self._request.stream else "message"] = message
            # OpenAI and vLLM both say "stop" after a call that the request has named.
            is_named = isinstance(getattr(self._request, "tool_choice", None), Tool)
            if finish_reason == "stop" and self._sent_calls[index] and not is_named:
                choice["finish_reason"] = "tool_calls"
        else:
            choice["text"] = self._echoed_prompt(index) + text if is_first else text
        if self._with_token_ids:
            choice["token_ids"] = [output.token.id for output in outputs]
        if self._with_logprobs and self._is_chat:
            choice["logprobs"] = {"content": self._logprob_entries(outputs)}
        elif self._with_logprobs:
            choice["logprobs"] = self._completion_logprobs(outputs, offset)
        return choice

    def _message(self, index: int, outputs: list[TokenOutput]) -> Json:
        """Returns the content and the tool calls of a chat choice's outputs."""
        parts = [part for output in outputs for part in output.parts]
        content = "".join(part for part in parts if isinstance(part, str))
        calls = []
        for part in parts:
            if isinstance(part, ToolCall):
                call: Json = {"id": f"call_{uuid.uuid4().hex}", "type": "function"}
                if self._request.stream:
                    call["index"] = self._sent_calls[index]
                calls.append(call | {"function": part._asdict()})
                self._sent_calls[index] += 1
        return {"content": content or None, "tool_calls": calls} if calls else {"content": content}

    def _echoed_prompt(self, index: int) -> str:
        """Returns the choice's prompt if the request has `echo`, and otherwise an empty string."""
        if not (isinstance(self._request, CompletionRequest) and self._request.echo):
            return ""
        prompt = self._request.prompt[index // self._request.n]
        return prompt if isinstance(prompt, str) else self._model.decode(prompt)

    def _logprob_entry(self, token: int, logprob: float) -> Json:
        token_bytes = self._model.token_bytes(token)
        return {
            "token": token_bytes.decode(errors="backslashreplace"),
            "logprob": max(logprob, _MIN_LOGPROB),
            "bytes": list(token_bytes),
        }

    def _logprob_entries(self, outputs: list[TokenOutput]) -> list[Json]:
        """Returns log-probabilities in the shape of the chat API: one object for each token."""
        entries = []
        for output in outputs:
            entry = self._logprob_entry(output.token.id, output.token.logprob)
            entry["top_logprobs"] = [self._logprob_entry(*top) for top in output.token.top_logprobs]
            entries.append(entry)
        return entries

    def _completion_logprobs(self, outputs: list[TokenOutput], offset: int) -> Json:
        """Returns log-probabilities in the shape of the completions API: parallel lists."""
        entries = self._logprob_entries(outputs)
        offsets = []
        for output in outputs:
            offsets.append(offset)
            offset += len(output.text)
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            "top_logprobs": [
                {top["token"]: top["logprob"] for top in [*entry["top_logprobs"], entry]}
                for entry in entries
            ],
            "text_offset": offsets,
        }
