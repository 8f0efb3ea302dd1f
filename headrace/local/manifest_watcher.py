"""Follows edits to manifest files and their keys. A broken edit changes nothing that runs."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from autoscaler.api_keys import Access, BadKeys, closed_by_rejected_edit, read_access
from autoscaler.fleets.local.environment import with_secrets
from autoscaler.fleets.local.run_dir import LocalService
from headrace.local.key_files import KeyFiles
from headrace_core.errors import BadInput
from headrace_core.kube.objects import Object
from manifests.kinds.inference_service.key_sources import asks_for_other_keys
from manifests.parse.documents import Document, find_object, is_named, manifest_files
from manifests.parse.uri import FolderUri, parse_uri
from manifests.read import is_service, read_all, read_services, services_in
from manifests.spec import ServiceSpec

log = logging.getLogger(__name__)
Stamp = tuple[int, int, int] | None


class ManifestWatcher:
    def __init__(self, paths: Sequence[Path]) -> None:
        """Raises `BadInput`: at the start there is nothing good to fall back on."""
        read_services(paths, local=True)
        self._paths = paths
        self._read: dict[Path, Stamp] = {}
        self._refused: dict[Path, BadInput] = {}
        self._seen = self._stamps()
        # All at once, since a service may not do without a runtime from a later file.
        self._good = {file: read_all([file]) for file in self._seen}
        self.services: list[ServiceSpec] = []
        self.served: list[LocalService] = []
        self._attempted: dict[Path, list[Document]] = {}  # each file as it last parsed
        self._key_files = KeyFiles()
        self._key_paths: dict[str, Path] = {}  # by service
        self.poll()

    def poll(self) -> bool:
        """Whether `served` changed."""
        edited = self._poll_manifests()
        if not self._key_files.poll(set(self._key_paths.values())) and not edited:
            return False
        before, self.served = self.served, [LocalService(s, self._access(s)) for s in self.services]
        known = {(service.key, access.problem) for service, access in before}
        for service, access in self.served:
            if access.problem and (service.key, access.problem) not in known:
                log.error("%s: %s", service.key, access.problem)
        return self.served != before

    def _access(self, service: ServiceSpec) -> Access:
        for file, refusal in self._refused.items():
            for edit in filter(is_service, self._attempted.get(file, [])):
                ours = is_named(edit, service.namespace, service.name)
                if ours and asks_for_other_keys(edit.body, service.key_sources):
                    return closed_by_rejected_edit(str(refusal))

        def secret(name: str) -> Object:
            # A key is revoked even by an edit that is refused for something else.
            latest = _documents(self._attempted)
            if found := find_object(latest, "Secret", service.namespace, name):
                return found
            raise BadKeys(f"the Secret {name} of {service.namespace} is not among the manifests")

        path = self._key_paths.get(service.key)
        return read_access(
            service.key_sources, secret, self._key_files.content(path) if path else b""
        )

    def _poll_manifests(self) -> bool:
        """Whether any was read. A file is read once it has stood still for one poll."""
        stamps, before, self._seen = (now := self._stamps()), self._seen, now
        if stamps != before or stamps == self._read:
            return False
        self._good = {file: found for file, found in self._good.items() if file in stamps}
        self._attempted = {file: found for file, found in self._attempted.items() if file in stamps}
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
        found, documents = _services(self._good), _documents(self._good)
        self.services = sorted(
            (with_secrets(s, documents) for s, _ in found), key=lambda s: age.get(s.key, len(age))
        )
        self._key_paths = {
            service.key: folder / service.key_sources.file
            for service, folder in found
            if service.key_sources and service.key_sources.file
        }
        return True

    def _take(self, file: Path) -> BadInput | None:
        if not (stamp := _stamp(file)) or not stamp[1]:  # gone, or empty
            self._attempted[file] = []
        try:
            self._attempted[file] = read_all([file])
            candidate = self._good | {file: self._attempted[file]}
            if candidate != self._good:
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


def _documents(files: dict[Path, list[Document]]) -> list[Document]:
    return [document for found in files.values() for document in found]


def _services(files: dict[Path, list[Document]]) -> list[tuple[ServiceSpec, Path]]:
    """Each with the folder of its manifest."""
    documents = _documents(files)
    folders = [Path(document.file).parent for document in documents if is_service(document)]
    pairs = zip(services_in(documents, local=True), folders, strict=True)
    return [(_anchored(service, folder), folder) for service, folder in pairs]


def _anchored(service: ServiceSpec, folder: Path) -> ServiceSpec:
    """A relative path is looked for beside the manifest, then in the working directory."""

    def beside(text: str) -> str:
        uri = parse_uri(text)
        here = isinstance(uri, FolderUri) and folder / uri.path
        return str(here.absolute()) if here and here.exists() else text

    mounts = tuple(mount._replace(uri=beside(mount.uri)) for mount in service.mounts)
    return replace(
        service, storage_uri=service.storage_uri and beside(service.storage_uri), mounts=mounts
    )
