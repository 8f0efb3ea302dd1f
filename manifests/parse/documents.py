"""Loads YAML or JSON files into plain objects that remember the line of each field."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from headrace_core.errors import BadInput, FieldPath, dotted
from headrace_core.kube.objects import Object, dig

MAX_FILE_BYTES = 1 << 20
# These two are counted with aliases expanded, which is what stops an alias bomb.
_MAX_VALUES = 100_000
_MAX_CHARACTERS = 4 << 20
_MAX_DEPTH = 40
_STANDARD_INPUT = Path("-")
_MANIFEST_SUFFIXES = {".yaml", ".yml", ".json"}
_TAG_PREFIX = "tag:yaml.org,2002:"
# What a paste from a web page or a chat leaves near a syntax error, and how to fix it.
_SYNTAX_FIXES = {
    "\t": "indent with spaces, not tabs",
    "\xa0": "replace the no-break space here with a plain one",
    "```": "remove the Markdown fence",
}


@dataclass(frozen=True)
class Document:
    """One Kubernetes object from a file, with the line number of each of its fields."""

    body: dict[str, Any]
    file: str
    lines: dict[FieldPath, int]

    def locate(self, path: FieldPath = ()) -> str:
        """Returns `file:line` of a field, or of its nearest parent if the field is absent."""
        while path not in self.lines:
            path = path[:-1]
        return f"{self.file}:{self.lines[path]}"


def find_object(
    documents: Iterable[Document], kind: str, namespace: str, name: str
) -> Object | None:
    for document in documents:
        if document.body.get("kind") == kind and is_named(document, namespace, name):
            return document.body
    return None


def is_named(document: Document, namespace: str, name: str) -> bool:
    metadata = document.body.get("metadata")
    return (dig(metadata, "namespace") or "default") == namespace and dig(metadata, "name") == name


def manifest_files(path: Path) -> list[Path]:
    """Returns a folder's YAML and JSON files that are not hidden, or else the path itself."""
    if not path.is_dir():
        return [path]
    return sorted(
        file
        for file in path.iterdir()
        if file.suffix.lower() in _MANIFEST_SUFFIXES and not file.name.startswith(".")
    )


def read_documents(file: Path) -> list[Document]:
    """Reads the objects in one file, where `-` is standard input. Raises `BadInput`."""
    name = "standard input" if file == _STANDARD_INPUT else str(file)
    try:
        is_pipe = file == _STANDARD_INPUT or file.is_fifo()
        data = _read_pipe(file) if is_pipe else _read_bytes(file)
    except OSError as error:
        raise BadInput(f"{name}: cannot be read: {error.strerror}") from None
    return parse_documents(data, name)


def parse_documents(data: bytes, file: str) -> list[Document]:
    """Parses the objects in YAML or JSON. Raises `BadInput`, whose message names `file`."""
    if len(data) > MAX_FILE_BYTES:
        raise BadInput(f"{file}: larger than the limit of 1 MiB for a manifest")
    text = _decode(data, file)
    builder = _DocumentBuilder(file)
    try:
        roots = list(yaml.compose_all(text, Loader=yaml.SafeLoader))
        return [document for root in roots for document in builder.documents(root)]
    except yaml.MarkedYAMLError as error:
        raise BadInput(_syntax_message(error, text, file)) from None
    except yaml.YAMLError as error:
        raise BadInput(f"{file}: not YAML or JSON: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise BadInput(f"{file}: nested deeper than the limit of {_MAX_DEPTH}") from None


def _read_bytes(file: Path) -> bytes:
    """Reads at most one byte past the limit, which is enough to refuse a larger file."""
    with open(0, "rb", closefd=False) if file == _STANDARD_INPUT else file.open("rb") as stream:
        return stream.read(MAX_FILE_BYTES + 1)


@cache
def _read_pipe(file: Path) -> bytes:
    """Reads a pipe and keeps its bytes, since a second read would find it empty."""
    return _read_bytes(file)


def _decode(data: bytes, file: str) -> str:
    """Decodes a file, and replaces the harmless tabs that PyYAML would refuse."""
    encoding = json.detect_encoding(data)  # YAML marks its encoding in the same way as JSON
    if encoding.startswith("utf-8"):
        # Bytes that are not UTF-8 do no harm in a comment, which may be in any code page.
        data = re.sub(
            rb"(?m)^[ \t]*#.*|[ \t]#[^\"'#\n]*$",
            lambda comment: comment[0].decode(errors="replace").encode(),
            data,
        )
    try:
        # Files that were concatenated each bring a byte order mark of their own.
        text = re.sub("(?m)^\ufeff", "", data.decode(encoding))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{file}:{line}: not UTF-8 text; save the file as UTF-8") from None
    if text.lstrip().startswith(("{", "[")):
        return text.replace("\t", " ")  # JSON may be indented with tabs, which YAML forbids
    return re.sub(r"(?m)[ \t]+(?=\r?$)", lambda trailing: trailing[0].replace("\t", " "), text)


def _syntax_message(error: yaml.MarkedYAMLError, text: str, file: str) -> str:
    """Describes a syntax error with its line and its likely fix."""
    line = error.problem_mark.line if error.problem_mark else 0
    nearby_text = "\n".join(text.splitlines()[max(0, line - 1) : line + 1])
    fixes = (fix for cause, fix in _SYNTAX_FIXES.items() if cause in nearby_text)
    fix = next(fixes, "check the indentation and quotes here")
    return f"{file}:{line + 1}: not YAML or JSON: {error.problem}; {fix}"


class _DocumentBuilder:
    """Builds the documents of one file from PyYAML's nodes, since only nodes know their lines."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._values_left, self._characters_left = _MAX_VALUES, _MAX_CHARACTERS
        self._lines: dict[FieldPath, int] = {}

    def documents(self, root: yaml.Node) -> list[Document]:
        self._lines = {}
        objects = dict(self._flatten(self._value(root, (), 0), ()))
        lines: dict[FieldPath, dict[FieldPath, int]] = {path: {} for path in objects}
        depths = {len(path) for path in objects}
        for field, line in self._lines.items():
            for depth in depths:
                if field[:depth] in lines and depth <= len(field):
                    lines[field[:depth]][field[depth:]] = line
        # An object that `<<` merged into a list has no lines under its own path.
        return [
            Document(body, self._file, lines[path] or {(): self._lines[()]})
            for path, body in objects.items()
        ]

    def _flatten(self, value: Any, path: FieldPath) -> Iterator[tuple[FieldPath, Object]]:
        """Yields the object itself, or each object in an array or a `List`, with its path."""
        if isinstance(value, list):
            for index, item in enumerate(value):
                yield from self._flatten(item, (*path, index))
        elif isinstance(value, dict) and str(value.get("kind")).endswith("List"):
            yield from self._flatten(value.get("items"), (*path, "items"))
        elif isinstance(value, dict):
            yield path, value
        elif value is not None:
            raise BadInput(
                f"{self._file}:{self._lines.get(path, self._lines[()])}: not a manifest: "
                "expected fields such as apiVersion and kind"
            )

    def _value(self, node: yaml.Node, path: FieldPath, depth: int) -> Any:
        self._values_left -= 1
        if self._values_left < 0:
            raise self._error(node, f"expands to more than the limit of {_MAX_VALUES:,} values")
        if depth > _MAX_DEPTH:
            raise self._error(node, f"nested deeper than the limit of {_MAX_DEPTH}")
        self._lines.setdefault(path, node.start_mark.line + 1)
        if isinstance(node, yaml.SequenceNode):
            return [
                self._value(item, (*path, index), depth + 1)
                for index, item in enumerate(node.value)
            ]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, depth + 1)
        self._count_text(node)
        return self._scalar(node)

    def _count_text(self, node: yaml.Node) -> None:
        self._characters_left -= len(node.value)
        if self._characters_left < 0:
            raise self._error(node, "its aliases expand to more than the limit of 4 MiB of text")

    def _mapping(self, node: yaml.Node, path: FieldPath, depth: int) -> dict[str, Any]:
        """Builds a mapping, with its `<<` merges applied and without its null fields."""
        fields: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        for key, child in node.value:
            if key.tag == _TAG_PREFIX + "merge":
                bases = self._value(child, (*path, "<<"), depth)
                if not isinstance(bases, list):
                    bases = [bases]
                for base in bases:
                    if not isinstance(base, dict):
                        raise self._error(key, "only a mapping can be merged with <<")
                    inherited.update({n: v for n, v in base.items() if n not in inherited})
            elif not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a field name must be text; is this an unrendered template?")
            elif key.value in fields:
                raise self._error(key, f"{dotted((*path, key.value))}: given twice; remove one")
            else:
                self._count_text(key)
                self._lines[(*path, key.value)] = key.start_mark.line + 1
                fields[key.value] = self._value(child, (*path, key.value), depth)
        if path[-1:] == ("annotations",):
            # An empty annotation of Headrace's is kept, so that it is refused. It may be a template
            # variable that was to name the API keys, and dropping it would leave the service open.
            for name, value in fields.items():
                if value is None and name.startswith("headrace.dev/"):
                    fields[name] = ""
        # To Kubernetes, a field left empty is a field left out.
        return {name: value for name, value in (inherited | fields).items() if value is not None}

    def _scalar(self, node: yaml.Node) -> Any:
        """Converts a scalar to a number or a boolean only where that loses nothing.

        So `no` and `1.10` stay the text that was written.
        """
        text: str = node.value
        tag = node.tag.removeprefix(_TAG_PREFIX)
        if tag == "null":
            return None
        if tag == "bool" and text.lower() in ("true", "false"):
            return text.lower() == "true"
        if tag == "int" and re.fullmatch(r"0[0-7]{3}", text):
            return int(text, 8)  # a file mode, such as a volume's defaultMode
        if tag in ("int", "float") and re.fullmatch(r"-?(0|[1-9]\d{0,17})(\.\d*[1-9])?", text):
            return json.loads(text)
        try:  # JSON writes a character past U+FFFF as two escapes, which PyYAML does not join.
            return text.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            raise self._error(node, "holds half of a Unicode character") from None

    def _error(self, node: yaml.Node, problem: str) -> BadInput:
        return BadInput(f"{self._file}:{node.start_mark.line + 1}: {problem}")
