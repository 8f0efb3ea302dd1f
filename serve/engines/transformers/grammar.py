"""Constrains decoding to a JSON schema, or to calls of given functions, with llguidance."""

import logging
from collections.abc import Collection
from typing import Any

import llguidance.hf
import orjson
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch import Tensor

from serve.api.errors import ApiError
from serve.engines.native.request import ChatRequest, Function, GenerationRequest
from serve.engines.native.validation import Json, needs_vllm

log = logging.getLogger(__name__)
_LIMITS = LLParserLimits(verbose_errors=False)
# Where white space is free, a small model may write it until `max_tokens`.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_NO_PARAMETERS: Json = {"properties": {}, "additionalProperties": False}


class Grammar:
    """Follows one sequence's output, and says which tokens cannot come next."""

    def __init__(self, matcher: LLMatcher, param: str) -> None:
        self._matcher = matcher
        self._param = param
        self._num_consumed_tokens = 0

    def copy(self) -> "Grammar":
        """Returns another for the same schema. This one must not have seen any output."""
        return Grammar(self._matcher.deep_copy(), self._param)

    def forbidden_tokens(self, output_tokens: list[int]) -> Tensor:
        """Returns a mask of the vocabulary.

        It first catches up with the output, so a step can be repeated and a stream resumed.
        """
        for token in output_tokens[self._num_consumed_tokens :]:
            if not self._matcher.is_stopped():  # `ignore_eos` goes on past the end
                self._matcher.consume_token(token)
        self._num_consumed_tokens = len(output_tokens)
        bias = self._matcher.compute_logit_bias()
        if self._matcher.is_error():
            cause = " ".join(self._matcher.get_error().split())[:300]
            message = f"The JSON schema in {self._param} cannot be used: {cause}"
            raise ApiError(400, message, param=self._param)
        return torch.frombuffer(bytearray(bias), dtype=torch.uint8) == 0


class GrammarCompiler:
    """Compiles grammars for one vocabulary."""

    def __init__(self, tokenizer: Any, vocabulary_size: int, stop_token_ids: Collection[int]):
        # This holds the interpreter's lock for a while, so it is not left to the first request.
        self._tokenizer: LLTokenizer | None = None
        try:
            size = max(vocabulary_size, len(tokenizer))
            self._tokenizer = llguidance.hf.from_tokenizer(tokenizer, size, sorted(stop_token_ids))
        except ValueError as error:
            log.warning("this model's tokenizer allows no JSON schemas: %s", error)

    def compile(self, request: GenerationRequest) -> Grammar:
        """Returns the grammar of a request's answer, and rejects a schema that is unusable."""
        if isinstance(request, ChatRequest) and (functions := request.forced_functions):
            several = request.tool_choice == "required" and request.parallel_tool_calls
            param, rules = "tools", _call_rules(functions, several)
        else:
            param, rules = request.schema_param, f"start: {_json_rule(request.output_schema or {})}"
        if not self._tokenizer:
            raise needs_vllm(param, "With this model's tokenizer, a JSON schema")
        source = LLMatcher.grammar_from_lark(rules)
        grammar = Grammar(LLMatcher(self._tokenizer, source, log_level=0, limits=_LIMITS), param)
        grammar.forbidden_tokens([])  # raises now, before the request has joined the batch
        return grammar


def _call_rules(functions: list[Function], several: bool) -> str:
    """Returns the Lark rules of a JSON array of calls, which `ForcedCallParser` reads.

    Each function's schema stays a document of its own, so that its `$ref`s hold.
    """
    calls = []
    for function in functions:
        opening = f'{{"name": {orjson.dumps(function.name).decode()}, "arguments": '
        arguments = _json_rule((function.parameters or _NO_PARAMETERS) | {"type": "object"})
        calls.append(f'{orjson.dumps(opening).decode()} {arguments} "}}"')
    more_calls = '(", " call)*' if several else ""
    return f'start: "[" call {more_calls} "]"\ncall: ' + "\n | ".join(calls)


def _json_rule(schema: Json) -> str:
    return "%json " + orjson.dumps(schema | {"x-guidance": _JSON_STYLE}).decode()
