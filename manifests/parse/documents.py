"""Turns YAML or JSON files into plain objects that remember the line of each field."""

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

STANDARD_INPUT = Path("-")
MAX_FILE_BYTES = 1 << 20
MAX_NODES = 100_000  # counted with aliases expanded, which is what stops an alias bomb
MAX_DEPTH = 40
_SUFFIXES = {".yaml", ".yml", ".json"}
_TAG = "tag:yaml.org,2002:"
_PASTED = {
    "\t": "indent with spaces, not tabs",
    "\xa0": "replace the no-break space here with a plain one",
    "```": "remove the Markdown fence",
}


@dataclass(frozen=True)
class Document:
    body: dict[str, Any]
    file: str
    lines: dict[FieldPath, int]

    def locate(self, path: FieldPath = ()) -> str:
        """`file:line` of a field, or of its nearest parent when the field is absent."""
        while path not in self.lines:
            path = path[:-1]
        return f"{self.file}:{self.lines[path]}"


def manifest_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    return sorted(p for p in path.iterdir() if p.suffix.lower() in _SUFFIXES and p.name[0] != ".")


def read_documents(file: Path) -> list[Document]:
    """`-` is standard input."""
    name = "standard input" if file == STANDARD_INPUT else str(file)
    try:
        data = _read_once(file) if file == STANDARD_INPUT or file.is_fifo() else _read(file)
    except OSError as error:
        raise BadInput(f"{name}: cannot be read: {error.strerror}") from None
    return parse_documents(data, name)


def _read(file: Path) -> bytes:
    with open(0, "rb", closefd=False) if file == STANDARD_INPUT else file.open("rb") as stream:
        return stream.read(MAX_FILE_BYTES + 1)


_read_once = cache(_read)  # a pipe has nothing for a second reader


def parse_documents(data: bytes, file: str) -> list[Document]:
    if len(data) > MAX_FILE_BYTES:
        raise BadInput(f"{file}: larger than the limit of 1 MiB for a manifest")
    text = _decode(data, file)
    builder = _Builder(file)
    try:
        roots = list(yaml.compose_all(text, Loader=yaml.SafeLoader))
        return [document for root in roots for document in builder.documents(root)]
    except yaml.MarkedYAMLError as error:
        raise BadInput(_syntax_message(error, text, file)) from None
    except yaml.YAMLError as error:
        raise BadInput(f"{file}: not YAML or JSON: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise BadInput(f"{file}: nested deeper than the limit of {MAX_DEPTH}") from None


def _decode(data: bytes, file: str) -> str:
    encoding = json.detect_encoding(data)  # YAML is told apart in the same way
    if encoding.startswith("utf-8"):  # a comment may be in any code page
        data = re.sub(
            rb"(?m)^[ \t]*#.*|[ \t]#[^\"'#\n]*$",
            lambda m: m[0].decode(errors="replace").encode(),
            data,
        )
    try:
        # Files that were joined each bring a byte order mark of their own.
        text = re.sub("(?m)^\ufeff", "", data.decode(encoding))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{file}:{line}: not UTF-8 text; save the file as UTF-8") from None
    if text.lstrip().startswith(("{", "[")):
        return text.replace("\t", " ")  # JSON may be indented with tabs, which YAML forbids
    return re.sub(r"(?m)[ \t]+(?=\r?$)", lambda blank: blank[0].replace("\t", " "), text)


def _syntax_message(error: yaml.MarkedYAMLError, text: str, file: str) -> str:
    line = error.problem_mark.line if error.problem_mark else 0
    nearby = "\n".join(text.splitlines()[max(0, line - 1) : line + 1])
    fixes = (fix for culprit, fix in _PASTED.items() if culprit in nearby)
    fix = next(fixes, "check the indentation and quotes here")
    return f"{file}:{line + 1}: not YAML or JSON: {error.problem}; {fix}"


class _Builder:
    """Builds values from YAML nodes, since only the nodes know their lines."""

    def __init__(self, file: str) -> None:
        self._file = file
        self._nodes_left = MAX_NODES
        self._lines: dict[FieldPath, int] = {}

    def documents(self, root: yaml.Node) -> Iterator[Document]:
        self._lines = {}
        yield from self._unwrap(self._value(root, (), 0), ())

    def _unwrap(self, value: Any, at: FieldPath) -> Iterator[Document]:
        if isinstance(value, list):
            for index, item in enumerate(value):
                yield from self._unwrap(item, (*at, index))
        elif isinstance(value, dict) and str(value.get("kind")).endswith("List"):
            yield from self._unwrap(value.get("items"), (*at, "items"))
        elif isinstance(value, dict):
            lines = {p[len(at) :]: n for p, n in self._lines.items() if p[: len(at)] == at}
            yield Document(value, self._file, lines)
        elif value is not None:
            raise BadInput(
                f"{self._file}:{self._lines[at]}: not a manifest: "
                "expected fields such as apiVersion and kind"
            )

    def _value(self, node: yaml.Node, path: FieldPath, depth: int) -> Any:
        self._nodes_left -= 1
        if self._nodes_left < 0:
            raise self._error(node, f"expands to more than the limit of {MAX_NODES:,} values")
        if depth > MAX_DEPTH:
            raise self._error(node, f"nested deeper than the limit of {MAX_DEPTH}")
        self._lines.setdefault(path, node.start_mark.line + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(n, (*path, i), depth + 1) for i, n in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path, depth + 1)
        return self._scalar(node)

    def _mapping(self, node: yaml.Node, path: FieldPath, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key, child in node.value:
            if key.tag == _TAG + "merge":
                bases = self._value(child, (*path, "<<"), depth)
                for base in bases if isinstance(bases, list) else [bases]:
                    if not isinstance(base, dict):
                        raise self._error(key, "only a mapping can be merged with <<")
                    merged = base | merged
            elif not isinstance(key, yaml.ScalarNode):
                raise self._error(key, "a field name must be text; is this an unrendered template?")
            elif key.value in own:
                raise self._error(key, f"{dotted((*path, key.value))}: given twice; remove one")
            else:
                self._lines[(*path, key.value)] = key.start_mark.line + 1
                own[key.value] = self._value(child, (*path, key.value), depth)
        if path[-1:] == ("annotations",):  # one of ours may be an unset variable for the API keys
            own |= {k: "" for k, v in own.items() if v is None and k.startswith("headrace.dev/")}
        # To Kubernetes, a field left empty is a field left out.
        return {key: value for key, value in (merged | own).items() if value is not None}

    def _scalar(self, node: yaml.Node) -> Any:
        """Text stays text unless it reads back the same, so `no` and `1.10` survive as written."""
        text: str = node.value
        kind = node.tag.removeprefix(_TAG)
        if kind == "null":
            return None
        if kind == "bool" and text.lower() in ("true", "false"):
            return text.lower() == "true"
        if kind == "int" and re.fullmatch(r"0[0-7]{3}", text):
            return int(text, 8)  # a file mode
        if kind in ("int", "float") and re.fullmatch(r"-?(0|[1-9]\d{0,17})(\.\d*[1-9])?", text):
            return json.loads(text)
        try:  # JSON writes characters past U+FFFF as two escapes
            return text.encode("utf-16", "surrogatepass").decode("utf-16")
        except UnicodeError:
            raise self._error(node, "holds half of a Unicode character") from None

    def _error(self, node: yaml.Node, problem: str) -> BadInput:
        return BadInput(f"{self._file}:{node.start_mark.line + 1}: {problem}")


def find_object(
    documents: Iterable[Document], kind: str, namespace: str, name: str
) -> Object | None:
    return next(
        (d.body for d in documents if d.body.get("kind") == kind and is_named(d, namespace, name)),
        None,
    )


def is_named(document: Document, namespace: str, name: str) -> bool:
    metadata = document.body.get("metadata")
    return (dig(metadata, "namespace") or "default", dig(metadata, "name")) == (namespace, name)
