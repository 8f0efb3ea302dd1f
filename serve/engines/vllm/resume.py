"""Resumes a stream that another replica began.

The prompt and the output so far go to /v1/completions as token ids, since chat templates would trim
text, and it could tokenize differently. The chunks that come back are rewritten so that they read
as the continuation of the original stream.
"""

from typing import Any, Literal

import aiohttp
import msgspec
import orjson

from serve.api.errors import ApiError
from serve.api.json_body import JsonBody
from serve.api.paths import CHAT, COMPLETIONS
from serve.api.prompts import count_prompts
from serve.api.request_context import EVENT_STREAM, RequestContext
from serve.api.sse import DONE, encode_event, event_data
from serve.engines.native.detokenizer import INCOMPLETE_CHARACTER, StopStringFilter
from serve.protocol import DeliveredOutput, resumable_after
from serve.upstream import complete_events, forward

Json = dict[str, Any]

# Each of these needs state that a bare completion cannot be given, or reports on the prompt.
_NON_RESUMABLE_FIELDS = (
    "echo",
    "functions",
    "include_stop_str_in_output",
    "kv_transfer_params",
    "mm_payload",
    "prompt_embeds",
    "prompt_logprobs",
    "structured_outputs",
    "thinking_token_budget",
    "use_beam_search",
)
# These are copied from the original request to the one that continues it.
_COPIED_FIELDS = (
    "allowed_token_ids",
    "bad_words",
    "cache_salt",
    "frequency_penalty",
    "ignore_eos",
    "logit_bias",
    "min_p",
    "model",
    "presence_penalty",
    "priority",
    "repetition_detection",
    "repetition_penalty",
    "seed",
    "skip_special_tokens",
    "spaces_between_special_tokens",
    "stop_token_ids",
    "stream_options",
    "temperature",
    "top_k",
    "top_p",
    "vllm_xargs",
    "watermarking",
)
_MAX_MESSAGES_BYTES = 4 << 20  # looking for media in more would hold the event loop too long
_COMPLETION_DEFAULT_MAX_TOKENS = 16  # OpenAI's
_CONTEXT_TOKENS = 8  # of the prompt's end, which decide the space before the output


class _TextPart(msgspec.Struct, gc=False):
    type: Literal["text"]


class _TextMessage(msgspec.Struct, gc=False):
    content: str | list[_TextPart] | None = None


async def can_resume(path: str, body: JsonBody) -> bool:
    """Returns whether a request streams one choice of plain text, which token ids can continue."""
    if path not in (CHAT, COMPLETIONS) or body.get("stream") is not True:
        return False
    logprobs = body.get("logprobs")
    return not (
        any(body.get(name) for name in _NON_RESUMABLE_FIELDS)
        or any(name.startswith("guided_") for name in body)
        or body.get("n") not in (None, 1)
        or await count_prompts(body) > 1
        or (body.get("tools") and body.get("tool_choice") != "none")
        or body.get("response_format") not in (None, {"type": "text"})
        or body.get("include_reasoning") is False
        or (logprobs is not None and logprobs is not False)  # 0 asks for the sampled token's
        or len(body.raw.get("messages", b"")) > _MAX_MESSAGES_BYTES
        or _has_media(body)
    )


def _has_media(body: JsonBody) -> bool:
    try:
        msgspec.json.decode(body.raw.get("messages", b"[]"), type=list[_TextMessage] | None)
    except msgspec.ValidationError:
        return True
    return False


async def resume(
    session: aiohttp.ClientSession,
    url: str,
    ctx: RequestContext,
    fields: JsonBody,
    delivered: DeliveredOutput,
) -> None:
    """Streams the part of an answer that follows `delivered`, from the vLLM at `url`."""

    async def detokenize(token_ids: list[int]) -> str:
        request = {"model": fields.get("model"), "tokens": token_ids}
        async with forward(session, f"{url}/detokenize", ctx, orjson.dumps(request)) as response:
            if not response.ok:
                raise ApiError.from_body(response.status, await response.read())
            return str((await response.json())["prompt"])

    context_ids = delivered.prompt_token_ids[-_CONTEXT_TOKENS:]
    output_ids = list(delivered.token_ids)
    text = await detokenize(context_ids + output_ids)
    # If the prompt ends inside a character, vLLM streams the whole prompt back.
    while output_ids and text.endswith(INCOMPLETE_CHARACTER):
        output_ids.pop()
        text = await detokenize(context_ids + output_ids)
    unsent_text = ""
    if _stop_strings(fields):  # vLLM has buffered the last characters, which might have begun one
        output_text = text.removeprefix(await detokenize(context_ids))
        if not output_text.startswith(delivered.text):
            raise ApiError(400, "its text does not match its tokens.")
        unsent_text = output_text.removeprefix(delivered.text)

    rewriter = _ChunkRewriter(
        fields,
        is_chat=ctx.path == CHAT,
        prompt_tokens=len(delivered.prompt_token_ids),
        completion_tokens=len(output_ids),
        unsent_text=unsent_text,
    )
    request = _continuation_request(ctx.path, fields, delivered.prompt_token_ids, output_ids)
    async with forward(session, url + COMPLETIONS, ctx, msgspec.json.encode(request)) as response:
        if not response.ok:
            raise ApiError.from_body(response.status, await response.read())
        await ctx.start_response(200, EVENT_STREAM, [resumable_after(len(output_ids))])
        async for events in complete_events(response):
            await ctx.write(rewriter.rewrite(events))
            if rewriter.stopped:
                break
    await ctx.end()


def _stop_strings(fields: JsonBody) -> list[str]:
    stop = fields.get("stop") or []
    return [stop] if isinstance(stop, str) else stop


def _continuation_request(
    path: str, fields: JsonBody, prompt_ids: list[int], output_ids: list[int]
) -> Json:
    """Returns the completion request that generates what follows `output_ids`."""
    if path == CHAT:
        max_tokens = fields.get("max_completion_tokens") or fields.get("max_tokens")
    else:
        max_tokens = fields.get("max_tokens", _COMPLETION_DEFAULT_MAX_TOKENS)
    if max_tokens:  # null runs to the end of the context
        max_tokens = int(max_tokens) - len(output_ids)
    copied: Json = {
        name: fields.raw[name] for name in _COPIED_FIELDS if fields.get(name) is not None
    }
    return copied | {
        "prompt": prompt_ids + output_ids,
        "max_tokens": max_tokens,
        "min_tokens": max(0, int(fields.get("min_tokens") or 0) - len(output_ids)),
        "stop": _stop_strings(fields),
        "include_stop_str_in_output": True,  # so that vLLM buffers nothing before our filter
        "stream": True,
        "return_token_ids": True,
    }


class _ChunkRewriter:
    """Rewrites the chunks of the continuation as chunks of the original request.

    It applies the stop strings itself, since one may span the point of failover.
    """

    def __init__(
        self,
        fields: JsonBody,
        *,
        is_chat: bool,
        prompt_tokens: int,
        completion_tokens: int,
        unsent_text: str,
    ) -> None:
        self._is_chat = is_chat
        self._prompt_tokens = prompt_tokens
        self._completion_tokens = completion_tokens
        self._unsent_text = unsent_text
        self._stop_filter = StopStringFilter(_stop_strings(fields))
        self._min_tokens = int(fields.get("min_tokens") or 0)
        self._include_usage = (fields.get("stream_options") or {}).get("include_usage")

    @property
    def stopped(self) -> bool:
        return self._stop_filter.stopped

    def rewrite(self, events: bytes) -> bytes:
        """Returns the events to send in place of these. At a stop string, it ends the stream."""
        rewritten = b""
        for data in event_data(events):
            chunk = orjson.loads(data) if data.startswith(b"{") else None
            if chunk is None or "error" in chunk:
                rewritten += encode_event(data)
                continue
            for choice in chunk["choices"]:
                self._rewrite_choice(choice)
            if self._is_chat:
                chunk["object"] = "chat.completion.chunk"
            if chunk.get("usage"):
                chunk["usage"] = self._usage()
            rewritten += encode_event(orjson.dumps(chunk))
            if self.stopped:
                if self._include_usage:
                    usage_chunk = chunk | {"choices": [], "usage": self._usage()}
                    rewritten += encode_event(orjson.dumps(usage_chunk))
                return rewritten + encode_event(DONE)
        return rewritten or events  # events without data are keep-alive comments

    def _rewrite_choice(self, choice: Json) -> None:
        self._completion_tokens += len(choice["token_ids"])
        choice.pop("prompt_token_ids", None)
        text = self._unsent_text + choice.pop("text")
        self._unsent_text = ""
        if self._completion_tokens > self._min_tokens:
            text = self._stop_filter.add(text)
        if self.stopped:
            choice["finish_reason"] = "stop"
        elif choice.get("finish_reason"):
            text += self._stop_filter.flush()
        if self._is_chat:
            choice["delta"] = {"content": text}
        else:
            choice["text"] = text

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
        }
