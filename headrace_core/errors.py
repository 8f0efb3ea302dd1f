"""Defines the errors that are shown to users as a message alone, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches

FieldPath = tuple[str | int, ...]


class HeadraceError(Exception):
    """A failure at run time with a known cause."""

    exit_code = 1


class BadInput(HeadraceError):
    """Something the user wrote is wrong, so trying again cannot help."""

    exit_code = 2


class BadField(BadInput):
    """One field of a manifest is wrong. Whoever has the file adds its name and the line."""

    def __init__(self, path: FieldPath, problem: str) -> None:
        super().__init__(f"{dotted(path)}: {problem}" if path else problem)
        self.path, self.problem = path, problem


def dotted(path: FieldPath) -> str:
    """Formats a field's path as manifests' errors show it, such as `spec.args[0]`."""
    return "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in path).removeprefix(".")


def closest(word: str, choices: Iterable[str]) -> str | None:
    """Returns the choice that `word` is probably a misspelling of."""
    by_lower = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(word.lower().replace("_", ""), by_lower, n=1, cutoff=0.75)
    return by_lower[matches[0]] if matches else None
