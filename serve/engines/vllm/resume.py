"""Continues an answer that another replica began.

The prompt and the answer so far go to /v1/completions as token ids, since text would be trimmed by
chat templates and split into other tokens. What comes back is dressed as the rest of the original.
"""

from typing import Any

import aiohttp
import orjson

from serve.api.errors import ApiError
from serve.api.paths import CHAT, COMPLETIONS
from serve.api.prompts import prompts_of
from serve.api.request_context import DONE, EVENT_STREAM, RequestContext
from serve.engines.native.text import StopStringFilter
from serve.protocol import DeliveredOutput, resumable_after
from serve.upstream import forward, whole_events

Json = dict[str, Any]

# Each of these needs state that a bare completion cannot be given, or reports on the prompt.
_NOT_RESUMABLE = (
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
_CARRIED_OVER = (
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
_COMPLETION_DEFAULT_TOKENS = 16
_CONTEXT_TOKENS = 8  # of the prompt, which decide the space before the answer


def can_resume(path: str, fields: Json) -> bool:
    if path not in (CHAT, COMPLETIONS) or fields.get("stream") is not True:
        return False
    logprobs = fields.get("logprobs")
    return not (
        any(fields.get(name) for name in _NOT_RESUMABLE)
        or any(name.startswith("guided_") for name in fields)
        or fields.get("n") not in (None, 1)
        or len(prompts_of(fields)) > 1
        or (fields.get("tools") and fields.get("tool_choice") != "none")
        or fields.get("response_format") not in (None, {"type": "text"})
        or fields.get("include_reasoning") is False
        or (logprobs is not None and logprobs is not False)
        or _has_media(fields.get("messages"))
    )


def _has_media(messages: Any) -> bool:
    contents = (
        (m.get("content") for m in messages if isinstance(m, dict))
        if isinstance(messages, list)
        else ()
    )
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return any(isinstance(part, dict) and part.get("type") != "text" for part in parts)


async def resume(
    session: aiohttp.ClientSession,
    url: str,
    ctx: RequestContext,
    fields: Json,
    delivered: DeliveredOutput,
) -> None:
    async def decode(ids: list[int]) -> str:
        request = {"model": fields.get("model"), "tokens": ids}
        async with forward(session, f"{url}/detokenize", ctx, orjson.dumps(request)) as reply:
            if not reply.ok:
                raise ApiError.from_body(reply.status, await reply.read())
            return str((await reply.json())["prompt"])

    context, ids = delivered.prompt_token_ids[-_CONTEXT_TOKENS:], list(delivered.token_ids)
    # After half a character, vLLM streams the whole prompt back.
    while (text := await decode(context + ids)).endswith("\ufffd") and ids:
        ids.pop()
    unsent = ""
    if stops := _stops(fields):  # vLLM keeps back the last characters, which may begin a stop
        answer = text.removeprefix(await decode(context))
        if not answer.startswith(delivered.text):
            raise ApiError(400, "its text is not what its tokens spell.")
        unsent = answer.removeprefix(delivered.text)

    rest = _Rest(ctx.path == CHAT, fields, delivered, ids, stops, unsent)
    body = orjson.dumps(_completion_request(ctx.path, fields, delivered, ids))
    async with forward(session, url + COMPLETIONS, ctx, body) as response:
        if not response.ok:
            raise ApiError.from_body(response.status, await response.read())
        await ctx.start_response(200, EVENT_STREAM, [resumable_after(len(ids))])
        async for events in whole_events(response):
            await ctx.write(rest.edit(events))
            if rest.stopped:
                break
    await ctx.end()


def _stops(fields: Json) -> list[str]:
    stop = fields.get("stop") or []
    return [stop] if isinstance(stop, str) else stop


def _completion_request(
    path: str, fields: Json, delivered: DeliveredOutput, ids: list[int]
) -> Json:
    if path == CHAT:
        most = fields.get("max_completion_tokens") or fields.get("max_tokens")
    else:
        most = fields.get("max_tokens", _COMPLETION_DEFAULT_TOKENS)
    return {name: fields[name] for name in _CARRIED_OVER if fields.get(name) is not None} | {
        "prompt": delivered.prompt_token_ids + ids,
        "max_tokens": most and int(most) - len(ids),  # null runs to the end of the context
        "min_tokens": max(0, int(fields.get("min_tokens") or 0) - len(ids)),
        "stop": _stops(fields),
        "include_stop_str_in_output": True,  # so that vLLM keeps nothing back from our filter
        "stream": True,
        "return_token_ids": True,
    }


class _Rest:
    """Turns the continuation's chunks into the original request's.

    Stop strings are looked for here, since one may lie across the cut.
    """

    def __init__(
        self,
        chat: bool,
        fields: Json,
        delivered: DeliveredOutput,
        ids: list[int],
        stops: list[str],
        unsent: str,
    ) -> None:
        self._chat, self._unsent = chat, unsent
        self._stops = StopStringFilter(stops)
        self._min_tokens = int(fields.get("min_tokens") or 0)
        self._wants_usage = (fields.get("stream_options") or {}).get("include_usage")
        self._prompt_tokens, self._tokens = len(delivered.prompt_token_ids), len(ids)

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    def edit(self, events: bytes) -> bytes:
        sent = b""
        for event in filter(None, events.split(b"\n\n")):
            if not event.startswith(b"data: {") or "error" in (chunk := orjson.loads(event[6:])):
                sent += event + b"\n\n"
                continue
            for choice in chunk["choices"]:
                self._edit_choice(choice)
            if self._chat:
                chunk["object"] = "chat.completion.chunk"
            if chunk.get("usage"):
                chunk["usage"] = self._usage()
            sent += b"data: %b\n\n" % orjson.dumps(chunk)
            if self.stopped:
                last = orjson.dumps(chunk | {"choices": [], "usage": self._usage()})
                return sent + (b"data: %b\n\n" % last if self._wants_usage else b"") + DONE
        return sent

    def _edit_choice(self, choice: Json) -> None:
        self._tokens += len(choice["token_ids"])
        choice.pop("prompt_token_ids", None)
        text, self._unsent = self._unsent + choice.pop("text"), ""
        if self._tokens > self._min_tokens:
            text = self._stops.add(text)
        if self.stopped:
            choice["finish_reason"] = "stop"
        elif choice.get("finish_reason"):
            text += self._stops.flush()
        choice |= {"delta": {"content": text}} if self._chat else {"text": text}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._tokens,
            "total_tokens": self._prompt_tokens + self._tokens,
        }
