"""Validates an object against a schema, and describes its main error with the likely fix."""

import re
from collections.abc import Iterator
from typing import Any, TypeVar, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from headrace_core.errors import BadField, FieldPath, closest, dotted
from manifests.parse.schema import SchemaModel

# Finds any sign that API keys are being set, even a misspelt or misplaced one, since it is also
# used on manifests that are refused. No message may quote text that it matches.
API_KEY_MENTION = re.compile(
    r"--api[-_]k|--ap(i[-_]?)?(?![\w-])|VLLM_API_KEY|headrace\.dev/api.?key|enable-auth\W+true",
    re.IGNORECASE,
)
_FIELDS_WITH_SECRETS = {"env", "parameters"}
# By the first word of pydantic's error type, such as `int_parsing`.
_EXPECTED_TYPES = {
    "int": "a whole number",
    "string": "text",
    "bool": "true or false",
    "list": "a list, each item starting with '- '",
    "dict": "a mapping of fields",
    "model": "a mapping of fields",
}

_Schema = TypeVar("_Schema", bound=SchemaModel)


def validate_as(schema: type[_Schema], body: Any, path: FieldPath = ()) -> _Schema:
    """Parses `body`, which is at `path` in its manifest, as `schema`. Raises `BadField`."""
    try:
        return schema.model_validate(body)
    except ValidationError as failure:
        error = min(failure.errors(), key=_report_order)
        raise BadField((*path, *error["loc"]), _describe(error, schema)) from None


def _report_order(error: ErrorDetails) -> int:
    """Orders errors so that a cause comes before its effects.

    A wrong `apiVersion` or `kind` makes other fields unknown, and a misspelt field is also missing.
    """
    if error["type"] == "literal_error" and len(error["loc"]) == 1:
        return 0
    if error["type"] == "extra_forbidden":
        return 1
    return 2


def _describe(error: ErrorDetails, schema: type[SchemaModel]) -> str:
    """Words one of pydantic's errors for someone who writes YAML."""
    error_type, context, value = error["type"], error.get("ctx", {}), _quote_input(error)
    if error_type == "extra_forbidden":
        return "unknown field; " + _fix_for_unknown_field(error["loc"], schema)
    if error_type == "missing":
        return "is missing; add it"
    if error_type == "value_error":
        return str(context["error"])
    if error_type == "literal_error":
        return f"must be {context['expected']}, not {value}"
    if error_type == "greater_than_equal":
        return f"must be at least {context['ge']}, not {value}"
    if error_type == "less_than_equal":
        return f"must be at most {context['le']}, not {value}"
    if error_type.endswith(("_type", "_parsing", "_from_float")):
        return f"must be {_EXPECTED_TYPES[error_type.partition('_')[0]]}, not {value}"
    return f"{error['msg']}, not {value}"


def _quote_input(error: ErrorDetails) -> str:
    """Quotes the start of the wrong value, unless it may hold a secret."""
    text = repr(error["input"])
    if API_KEY_MENTION.search(text) or _FIELDS_WITH_SECRETS.intersection(error["loc"]):
        return "what is written here"
    return text[:60]


def _fix_for_unknown_field(path: FieldPath, schema: type[SchemaModel]) -> str:
    """Suggests the right parent for a misplaced field, or the right name for a misspelt one."""
    name = str(path[-1])
    parent = tuple(step for step in path[:-1] if isinstance(step, str))  # without list indexes
    fields = list(_field_paths(schema, ()))

    def unlikeliness(candidate: FieldPath) -> tuple[bool, int]:
        # Of the many containers in a predictor, `model` is the one that people usually mean.
        # After that, a slip of the indentation moves a field by few levels.
        is_other_container = len(candidate) > 2 and "model" not in candidate
        return is_other_container, abs(len(candidate) - len(parent))

    if valid_parents := [field[:-1] for field in fields if field[-1] == name]:
        likeliest = min(valid_parents, key=unlikeliness)
        return f"it belongs under {dotted(likeliest) or 'the top level'}; check the indentation"
    if sibling := closest(name, (str(field[-1]) for field in fields if field[:-1] == parent)):
        return f"did you mean {sibling}?"
    return "remove it"


def _field_paths(annotation: Any, parent: FieldPath) -> Iterator[FieldPath]:
    """Yields the path of every field that a type annotation allows, at any depth."""
    if isinstance(annotation, type) and issubclass(annotation, SchemaModel):
        for name, field in annotation.model_fields.items():
            path = (*parent, field.alias or name)
            yield path
            yield from _field_paths(field.annotation, path)
    for argument in get_args(annotation):
        yield from _field_paths(argument, parent)
