"""Works out which files an image has in /models, from what each of its layers holds.

It touches no disk. A link is followed here, within the image, and is never written.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from headrace_core.errors import BadInput
from headrace_core.text import abridge
from manifests.stores.image import MODEL_FOLDER

MAX_ENTRIES = 100_000
_MAX_PATH_CHARACTERS = 1024
_MAX_DEPTH = 64
_MAX_LINKS_IN_A_PATH = 40  # as in Linux
_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"

Parts = tuple[str, ...]


class BadContent(BadInput):
    """A layer holds something that cannot be unpacked. The message does not name the image."""


class Entry(NamedTuple):
    """One member of a layer's archive."""

    parts: Parts
    kind: Literal["file", "folder", "symlink", "hardlink", "other"]
    target: str = ""  # where a link leads or, for a file, the key of its content


_Tree = dict[str, "_Tree | Entry"]


def split_path(name: str) -> Parts:
    """Returns the parts of a member's name. Raises `BadContent` for one that could lead outside."""
    parts = tuple(part for part in name.split("/") if part not in ("", "."))
    is_too_long = len(name) > _MAX_PATH_CHARACTERS or len(parts) > _MAX_DEPTH
    if ".." in parts or (is_too_long and affects_model(parts)):
        raise BadContent(f"it holds {abridge(name, 200)!r}, which is no safe file name")
    return parts


def affects_model(parts: Parts) -> bool:
    return bool(parts) and parts[0] in (MODEL_FOLDER, _WHITEOUT + MODEL_FOLDER, _OPAQUE)


def model_files(layers: Iterable[Sequence[Entry]]) -> dict[str, str]:
    """Returns the key of each file's content, by its path under /models. Raises `BadContent`."""
    root: _Tree = {}
    for entries in layers:
        # A whiteout hides only what the layers below have, wherever in its own it stands.
        for entry in sorted(entries, key=lambda entry: not _is_whiteout(entry)):
            _apply(root, entry)
    files: dict[str, str] = {}
    for count, (parts, leaf) in enumerate(_walk(root, (MODEL_FOLDER,))):
        if count > MAX_ENTRIES:  # links to folders multiply them
            raise BadContent(f"it has more than the limit of {MAX_ENTRIES:,} files")
        if leaf and leaf.kind == "file" and parts[1:]:
            files["/".join(parts[1:])] = leaf.target
    return files


def _is_whiteout(entry: Entry) -> bool:
    return any(part.startswith(_WHITEOUT) for part in entry.parts)


def _apply(root: _Tree, entry: Entry) -> None:
    *parents, name = entry.parts
    if _is_whiteout(entry):
        folder = _find(root, parents)
        if isinstance(folder, dict) and name == _OPAQUE:
            folder.clear()
        elif isinstance(folder, dict):
            folder.pop(name.removeprefix(_WHITEOUT), None)
    elif entry.kind == "folder":
        _make_folder(root, entry.parts)
    elif entry.kind == "hardlink":
        # It keeps the content that its target has now, whatever later layers do to that.
        original = _find(root, split_path(entry.target))
        _make_folder(root, parents)[name] = original if isinstance(original, Entry) else entry
    else:
        _make_folder(root, parents)[name] = entry


def _find(root: _Tree, parts: Sequence[str]) -> _Tree | Entry | None:
    node: _Tree | Entry | None = root
    for part in parts:
        node = node.get(part) if isinstance(node, dict) else None
    return node


def _make_folder(root: _Tree, parts: Sequence[str]) -> _Tree:
    """Returns a folder, which replaces any file or link that is in its way."""
    folder = root
    for part in parts:
        child = folder.get(part)
        if not isinstance(child, dict):
            child = folder[part] = {}
        folder = child
    return folder


def _walk(root: _Tree, parts: Parts) -> Iterator[tuple[Parts, Entry | None]]:
    """Yields a path and all under it, through links. A folder's entry is None."""
    if not root:
        return
    if len(parts) > _MAX_DEPTH:
        raise BadContent(f"its links under /{'/'.join(parts[:3])} lead in a circle")
    node = _resolve(root, parts)
    yield parts, node if isinstance(node, Entry) else None
    if isinstance(node, dict):
        for name in node:
            yield from _walk(root, (*parts, name))


def _resolve(root: _Tree, parts: Parts) -> _Tree | Entry:
    """Follows the links in a path, as the kernel would inside a container."""
    path = f"/{'/'.join(parts)}"
    trail: list[_Tree | Entry] = [root]
    remaining, links = list(reversed(parts)), 0
    while remaining:
        part, folder = remaining.pop(), trail[-1]
        if part == "..":
            trail = trail[:-1] or trail
        elif part not in ("", "."):
            node = folder.get(part) if isinstance(folder, dict) else None
            if node is None or (isinstance(node, Entry) and node.kind == "hardlink"):
                raise BadContent(
                    f"{path!r} is a link to something that /{MODEL_FOLDER} does not hold; "
                    "copy the file itself into the image"
                )
            if isinstance(node, dict) or node.kind != "symlink":
                trail.append(node)
                continue
            if (links := links + 1) > _MAX_LINKS_IN_A_PATH:
                raise BadContent(f"its links at {path!r} lead in a circle")
            if node.target.startswith("/"):
                trail = [root]
            remaining += reversed(node.target.split("/"))
    return trail[-1]
