"""Constrains decoding to a JSON schema, or to calls of given functions, with llguidance."""

import logging
import re
from collections.abc import Collection
from typing import Any

import llguidance.hf
import orjson
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch import Tensor

from serve.api.errors import ApiError
from serve.api.json_body import MAX_DEPTH
from serve.engines.native.request import ChatRequest, Function, GenerationRequest
from serve.engines.native.validation import Json, needs_vllm

log = logging.getLogger(__name__)
# llguidance follows `$ref`s by recursion, and a chain of between 1,000 and 2,000 objects overflows
# its stack, which ends the process. Its time grows with the square of an object's properties.
_MAX_SCHEMA_PARTS = 500
_MAX_BOUNDED_ITEMS = 10_000  # llguidance 1.7 allocates for each item that a bound allows
_BOUNDS = ("minItems", "maxItems", "minProperties", "maxProperties")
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
            raise _unusable(self._param, _cause(self._matcher.get_error()))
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
            param = request.schema_param
            rules = f"start: {_json_rule(request.output_schema or {}, param)}"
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
        schema = (function.parameters or _NO_PARAMETERS) | {"type": "object"}
        arguments = _json_rule(schema, "tools")
        calls.append(f'{orjson.dumps(opening).decode()} {arguments} "}}"')
    more_calls = '(", " call)*' if several else ""
    return f'start: "[" call {more_calls} "]"\ncall: ' + "\n | ".join(calls)


def _json_rule(schema: Json, param: str) -> str:
    _require_small(schema, param)
    return "%json " + orjson.dumps(schema | {"x-guidance": _JSON_STYLE}).decode()


def _require_small(schema: Json, param: str) -> None:
    num_objects = num_properties = 0
    num_items = 0.0
    level: list[Any] = [schema]
    for _ in range(MAX_DEPTH):
        objects = [value for value in level if isinstance(value, dict)]
        num_objects += len(objects)
        num_properties += sum(map(_count_properties, objects))
        if max(num_objects, num_properties) > _MAX_SCHEMA_PARTS:
            limit = f"over {_MAX_SCHEMA_PARTS} objects or properties"
            raise _unusable(param, f"it has {limit}; the vllm engine takes more")
        num_items += sum(map(_largest_bound, objects))
        if num_items > _MAX_BOUNDED_ITEMS:
            limit = f"add up to over {_MAX_BOUNDED_ITEMS:,}"
            raise _unusable(param, f"its bounds, such as minItems and maxItems, {limit}")
        level = [item for value in level if isinstance(value, list) for item in value]
        level += [item for value in objects for item in value.values()]
    if level:
        raise _unusable(param, f"it is nested more than {MAX_DEPTH} deep")


def _count_properties(schema: Json) -> int:
    names = (schema.get("properties"), schema.get("required"))
    return max(len(value) if isinstance(value, dict | list) else 0 for value in names)


def _largest_bound(schema: Json) -> float:
    bounds = (schema.get(name) for name in _BOUNDS)
    return max([0, *(bound for bound in bounds if isinstance(bound, int | float))])


def _cause(error: str) -> str:
    """Returns llguidance's error without its quotes of our grammar, which no caller has seen."""
    if error.startswith("NoExtension"):
        return "no JSON matches it"
    cause = re.split(r"\n +\d+ \| |<non-verbose/>", error)[0].rpartition("JSON schema: ")[2]
    return " ".join(cause.split())[:300]


def _unusable(param: str, cause: str) -> ApiError:
    return ApiError(400, f"The JSON schema in {param} cannot be used: {cause}.", param=param)
