"""Answers /v1/embeddings. A request's inputs share forward passes, and requests take turns."""

import asyncio
import base64
import time
import uuid
from array import array
from collections.abc import Iterator
from concurrent.futures import Executor
from typing import Literal

import orjson
from pydantic import Field

from serve.api.errors import ApiError, context_exceeded
from serve.api.request_context import JSON, RequestContext
from serve.engines.native.batcher import TokenMetrics
from serve.engines.native.model import EmbeddingModel
from serve.engines.native.request import Prompt
from serve.engines.native.sequences import require_in_vocabulary, require_short_text
from serve.engines.native.validation import (
    MAX_PROMPT_VALUES,
    Json,
    RequestBody,
    as_prompt_list,
    needs_vllm,
)

MAX_INPUTS = 2048  # OpenAI's


class EmbeddingRequest(RequestBody):
    """The body of POST /v1/embeddings, with its inputs always in a list."""

    prompt_fields = union_fields = ("input",)

    input: list[Prompt] = Field(min_length=1, max_length=MAX_INPUTS, fail_fast=True)
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    add_special_tokens: bool = True
    cache_salt: str = ""  # nothing is cached

    @classmethod
    def normalize(cls, fields: Json) -> None:
        if "messages" in fields:
            raise needs_vllm("messages")
        if "prompt" in fields:
            message = "prompt is for completions; put the text to embed in input."
            raise ApiError(400, message, param="prompt", code="unsupported_parameter")
        if "input" in fields:
            fields["input"] = as_prompt_list(fields["input"])


class Embedder:
    """Runs embedding requests on the model's thread."""

    def __init__(self, model: EmbeddingModel, executor: Executor, metrics: TokenMetrics) -> None:
        self._model = model
        self._executor = executor
        self._metrics = metrics
        self._num_running = 0
        self.num_steps = 0

    @property
    def busy(self) -> bool:
        return self._num_running > 0

    async def respond(self, ctx: RequestContext, request: EmbeddingRequest, name: str) -> None:
        self._require_dimensions(request.dimensions)
        prompts = await asyncio.to_thread(self._tokenize, request)
        items = await self._embed(prompts, request)
        num_tokens = sum(map(len, prompts))
        fields = {
            "id": f"embd-{uuid.uuid4().hex}",
            "object": "list",
            "created": int(time.time()),
            "model": name,
            "usage": {"prompt_tokens": num_tokens, "total_tokens": num_tokens},
        }
        # The answer may be over 100 MB, so it is never joined.
        parts = [orjson.dumps(fields)[:-1] + b',"data":[', *items]
        content_length = (b"content-length", b"%d" % (sum(map(len, parts)) + len(b"]}")))
        await ctx.start_response(200, JSON, [content_length])
        for part in parts:
            await ctx.write(part)
            await asyncio.sleep(0)
        await ctx.end(b"]}")

    def _require_dimensions(self, dimensions: int | None) -> None:
        allowed = self._model.matryoshka_dimensions
        if dimensions is None or dimensions in allowed:
            return
        if not allowed:
            message = "dimensions must be left out: this is not a Matryoshka model."
        elif isinstance(allowed, range):
            message = f"dimensions must be from 1 to {allowed[-1]}."
        else:
            message = f"dimensions must be one of {', '.join(map(str, allowed))}."
        raise ApiError(400, message, param="dimensions")

    def _tokenize(self, request: EmbeddingRequest) -> list[list[int]]:
        model, prompts, num_tokens = self._model, [], 0
        for index, item in enumerate(request.input):
            require_short_text(len(item), "input", model)
            add_special = request.add_special_tokens
            prompt = model.encode(item, add_special) if isinstance(item, str) else item
            if not prompt:
                raise ApiError(400, f"input {index} is empty.", param="input")
            if len(prompt) > model.context_tokens:
                detail = f"input {index} has at least {len(prompt)}"
                raise context_exceeded(model.context_tokens, detail, "input")
            require_in_vocabulary(prompt, "input", model)
            prompts.append(prompt)
            num_tokens += len(prompt)
            if num_tokens > MAX_PROMPT_VALUES:
                message = f"input has over {MAX_PROMPT_VALUES:,} tokens; split the request."
                raise ApiError(400, message, param="input")
        return prompts

    async def _embed(self, prompts: list[list[int]], request: EmbeddingRequest) -> list[bytes]:
        """Returns the JSON of each item of `data`, in the order of the inputs."""
        items = [b""] * len(prompts)

        def step(indices: list[int]) -> None:
            vectors = self._model.embed([prompts[i] for i in indices], request.dimensions)
            for index, vector in zip(indices, vectors, strict=True):
                items[index] = _encode_item(index, vector, request.encoding_format)

        self._num_running += 1
        try:
            for indices in _plan_steps(prompts, self._model.limits.prefill_budget_tokens):
                await asyncio.get_running_loop().run_in_executor(self._executor, step, indices)
                self.num_steps += 1
                self._metrics.prompt_tokens.inc(sum(len(prompts[i]) for i in indices))
        finally:
            self._num_running -= 1
        return items


def _plan_steps(prompts: list[list[int]], budget_tokens: int) -> Iterator[list[int]]:
    """Groups prompts of like length, so that each group is within the budget once it is padded."""
    group: list[int] = []
    for index in sorted(range(len(prompts)), key=lambda index: len(prompts[index])):
        if group and (len(group) + 1) * len(prompts[index]) > budget_tokens:
            yield group
            group = []
        group.append(index)
    yield group


def _encode_item(index: int, vector: "array[float]", encoding_format: str) -> bytes:
    value = base64.b64encode(vector).decode() if encoding_format == "base64" else vector.tolist()
    item = orjson.dumps({"index": index, "object": "embedding", "embedding": value})
    return b"," + item if index else item
