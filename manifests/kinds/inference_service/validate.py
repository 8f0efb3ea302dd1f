"""Checks an object against the schema, and words the first fault with its likely fix."""

from collections.abc import Iterator
from typing import Any, TypeVar, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from headrace_core.errors import BadField, FieldPath, closest, dotted
from manifests.kinds.inference_service.key_sources import KEY_MENTION
from manifests.kinds.inference_service.schema import Fields, InferenceService

_EXPECTED = {
    "int": "a whole number",
    "string": "text",
    "bool": "true or false",
    "list": "a list, each item starting with '- '",
    "dict": "a mapping of fields",
    "model": "a mapping of fields",
}


_Schema = TypeVar("_Schema", bound=Fields)


def validate(body: dict[str, Any]) -> InferenceService:
    if body.get("kind") == "LLMInferenceService":
        fix = "`headrace init --weights URI` writes an InferenceService for its model"
        raise BadField(("kind",), f"LLMInferenceService is not supported; {fix}")
    return validate_as(InferenceService, body)


def validate_as(schema: type[_Schema], body: Any, at: FieldPath = ()) -> _Schema:
    try:
        return schema.model_validate(body)
    except ValidationError as error:
        fault = min(error.errors(), key=_rank)
        raise BadField((*at, *fault["loc"]), _describe(fault, schema)) from None


def _rank(fault: ErrorDetails) -> int:
    """Causes first: another API has other fields, and a misspelt field is also a missing one."""
    if fault["type"] == "literal_error" and len(fault["loc"]) == 1:
        return 0
    return 1 if fault["type"] == "extra_forbidden" else 2


def _describe(fault: ErrorDetails, schema: type[Fields]) -> str:
    kind, context = fault["type"], fault.get("ctx", {})
    given = repr(fault["input"])
    may_be_key = KEY_MENTION.search(given) or {"env", "parameters"}.intersection(fault["loc"])
    given = "what stands here" if may_be_key else given[:60]
    if kind == "extra_forbidden":
        return "unknown field; " + _fix_for_unknown(fault["loc"], schema)
    if kind == "missing":
        return "is missing; add it"
    if kind == "value_error":
        return str(context["error"])
    if kind == "literal_error":
        return f"must be {context['expected']}, not {given}"
    if kind == "greater_than_equal":
        return f"must be at least {context['ge']}, not {given}"
    if kind == "less_than_equal":
        return f"must be at most {context['le']}, not {given}"
    if kind.endswith(("_type", "_parsing", "_from_float")):
        return f"must be {_EXPECTED[kind.partition('_')[0]]}, not {given}"
    return f"{fault['msg']}, not {given}"


def _fix_for_unknown(path: FieldPath, schema: type[Fields]) -> str:
    parent, name = tuple(p for p in path[:-1] if isinstance(p, str)), str(path[-1])
    known = list(_known_fields(schema, ()))
    if homes := [field[:-1] for field in known if field[-1] == name]:
        home = min(
            homes, key=lambda h: ("model" not in h and len(h) > 2, abs(len(h) - len(parent)))
        )
        return f"it belongs under {dotted(home) or 'the top level'}; check the indentation"
    if sibling := closest(name, (str(field[-1]) for field in known if field[:-1] == parent)):
        return f"did you mean {sibling}?"
    return "remove it"


def _known_fields(annotation: Any, at: FieldPath) -> Iterator[FieldPath]:
    if isinstance(annotation, type) and issubclass(annotation, Fields):
        for name, field in annotation.model_fields.items():
            path = (*at, field.alias or name)
            yield path
            yield from _known_fields(field.annotation, path)
    for inner in get_args(annotation):
        yield from _known_fields(inner, at)
