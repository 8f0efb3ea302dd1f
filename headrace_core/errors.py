"""Defines the errors that are shown to users as a message alone, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

from headrace_core.text import abridge

FieldPath = tuple[str | int, ...]
# A message may quote a manifest, and goes into an object's status.
_MAX_MESSAGE_CHARACTERS = 1000
_MAX_WARNINGS = 50


class HeadraceError(Exception):
    """A failure at run time with a known cause."""

    exit_code = 1


class BadInput(HeadraceError):
    """Something the user wrote is wrong, so trying again cannot help."""

    exit_code = 2


class BadField(BadInput):
    """One field of a manifest is wrong. Whoever has the file adds its name and the line."""

    def __init__(self, path: FieldPath, problem: str) -> None:
        problem = abridge(problem, _MAX_MESSAGE_CHARACTERS)
        super().__init__(f"{dotted(path)}: {problem}" if path else problem)
        self.path, self.problem = path, problem


def dotted(path: FieldPath) -> str:
    """Formats a field's path as manifests' errors show it, such as `spec.args[0]`."""
    text = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in path)
    return abridge(text.removeprefix("."), _MAX_MESSAGE_CHARACTERS // 2)


def bounded_warnings(warnings: Iterable[str]) -> tuple[str, ...]:
    """Returns a manifest's warnings without repeats, and with those past the limit only counted."""
    distinct = list(dict.fromkeys(warnings))
    kept = [abridge(warning, _MAX_MESSAGE_CHARACTERS) for warning in distinct[:_MAX_WARNINGS]]
    if len(distinct) > _MAX_WARNINGS:
        kept.append(f"{len(distinct) - _MAX_WARNINGS:,} more warnings are not shown")
    return tuple(kept)


def closest(word: str, choices: Iterable[str]) -> str | None:
    """Returns the choice that `word` is probably a misspelling of."""
    by_lower = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(word.lower().replace("_", ""), by_lower, n=1, cutoff=0.75)
    return by_lower[matches[0]] if matches else None
