"""Splits text into words as a shell would, and runs nothing.

The words are items of a container's `args`: a variable that only a pod knows becomes `$(NAME)`.
"""

import re
from collections.abc import Callable, Mapping

from headrace_core.errors import BadField, FieldPath
from manifests.parse.documents import MAX_FILE_BYTES

_VARIABLE = (
    r"\$(?:\((?P<kubelet>[A-Za-z_][\w.-]*)\)|(?P<bare>[A-Za-z_]\w*)"
    r"|\{(?P<braced>[A-Za-z_]\w*)(?::?-(?P<default>[^{}$`'\"]*))?\})"
)
_UNQUOTED = re.compile(
    rf"""(?P<blank>\s+)|'(?P<single>[^']*)'|"(?P<double>(?:[^"\\]|\\.)*+)"|\\(?P<escaped>.)"""
    rf"""|{_VARIABLE}|(?P<plain>[^\s'"\\$`;&|<>()]+|\$(?![({{]))|(?P<other>.)""",
    re.DOTALL,
)
_IN_DOUBLE_QUOTES = re.compile(rf'\\(?P<escaped>[$`"\\\n])|{_VARIABLE}|(?P<other>`|\$[({{])')


def split_words(
    text: str, known: Mapping[str, str], may_be_set: Callable[[str], bool], path: FieldPath
) -> list[str]:
    """Returns the words of `text`. Raises `BadField` for what only a running shell could do.

    `known` has the variables whose values are at hand. `may_be_set` tells those of the pod.
    """
    characters_left = MAX_FILE_BYTES

    def expand(match: re.Match[str]) -> str:
        nonlocal characters_left
        if match["escaped"]:
            return match["escaped"].strip("\n")
        if match["other"]:
            problem = "has a quote that is never closed; close it"
            if match["other"] not in "'\"\\":
                problem = (
                    f"{match['other']} needs a shell, and none runs here; quote it, write its "
                    "result, or give the container a command"
                )
            raise BadField(path, problem)
        name = match["kubelet"] or match["bare"] or match["braced"]
        if name in known:
            characters_left -= len(known[name])
            if characters_left < 0:
                raise BadField(path, "its variables expand to more than the limit of 1 MiB")
            return known[name] or match["default"] or ""
        if may_be_set(name):
            return f"$({name})"
        if match["default"] is None:
            raise BadField(path, f"the variable {name} is not set; add it under env")
        return match["default"]

    words: list[str] = []
    parts: list[str] = []  # of the word that is being read
    position = 0
    while match := _UNQUOTED.match(text, position):
        position = match.end()
        if match["plain"] and match["plain"].startswith("#") and not parts:
            position = text.find("\n", position) % (len(text) + 1)  # the end of the comment
        elif match["plain"] or match["single"] is not None:
            parts.append(match["plain"] or match["single"])
        elif match["double"] is not None:
            parts.append(_IN_DOUBLE_QUOTES.sub(expand, match["double"]))
        elif match["escaped"] not in (None, "\n"):
            parts.append(match["escaped"])
        else:  # blanks end a word, and so do those in the value of a variable outside quotes
            for piece in re.split(r"(\s+)", match["blank"] or expand(match)):
                if piece.isspace():
                    words += ["".join(parts)] if parts else []
                    parts = []
                elif piece:
                    parts.append(piece)
    return [*words, "".join(parts)] if parts else words
