"""Follows edits to manifest files. A broken edit changes nothing."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from manifests.documents import Document, manifest_files
from manifests.errors import BadInput
from manifests.read import is_service, read_all, read_services, services_in
from manifests.service import Service
from manifests.uri import FolderUri, parse_uri

log = logging.getLogger(__name__)
Stamp = tuple[int, int, int] | None


class ManifestFollower:
    def __init__(self, paths: Sequence[Path]) -> None:
        """Raises `BadInput`: at the start there is nothing good to fall back on."""
        read_services(paths)
        self._paths = paths
        self._good: dict[Path, list[Document]] = {}
        self._read: dict[Path, Stamp] = {}
        self._refused: dict[Path, BadInput] = {}
        self._seen = self._stamps()
        self.services: list[Service] = []
        self.poll()

    def poll(self) -> bool:
        """Whether `services` changed. A file is read once it has stood still for one poll."""
        stamps, before, self._seen = (now := self._stamps()), self._seen, now
        if stamps != before or stamps == self._read:
            return False
        self._good = {file: found for file, found in self._good.items() if file in stamps}
        edited = [f for f in stamps if f not in self._read or self._read[f] != stamps[f]]
        # A file that was refused as a duplicate may be fine now that another has changed.
        retried = [f for f in stamps if f in self._refused and f not in edited]
        self._refused = {f: error for f in (*edited, *retried) if (error := self._take(f))}
        for file in filter(self._refused.get, edited):
            log.error(
                "%s\n  The edit is not applied; what was running runs on.", self._refused[file]
            )
        self._read = stamps
        # Services keep their order, since the oldest owns a name that several claim.
        age = {service.key: index for index, service in enumerate(self.services)}
        services = sorted(_services(self._good), key=lambda s: age.get(s.key, len(age)))
        changed, self.services = services != self.services, services
        return changed

    def _take(self, file: Path) -> BadInput | None:
        try:
            candidate = self._good | {file: read_all([file])}
            _services(candidate)
        except BadInput as error:
            return error
        self._good = candidate
        return None

    def _stamps(self) -> dict[Path, Stamp]:
        return {file: _stamp(file) for path in self._paths for file in manifest_files(path)}


def _stamp(file: Path) -> Stamp:
    try:
        stat = file.stat()
    except OSError:
        return None
    return stat.st_ino, stat.st_size, stat.st_mtime_ns


def _services(files: dict[Path, list[Document]]) -> list[Service]:
    documents = [document for found in files.values() for document in found]
    folders = [Path(document.file).parent for document in documents if is_service(document)]
    return [_anchored(*pair) for pair in zip(services_in(documents), folders, strict=True)]


def _anchored(service: Service, folder: Path) -> Service:
    """A relative path is looked for beside the manifest, then in the working directory."""
    uri = parse_uri(service.storage_uri) if service.storage_uri else None
    if isinstance(uri, FolderUri) and (folder / uri.path).exists():
        return replace(service, storage_uri=str((folder / uri.path).absolute()))
    return service
