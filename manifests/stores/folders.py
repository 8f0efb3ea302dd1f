"""Describes the stores whose weights are used in place: a claim, and a local folder."""

import re
from dataclasses import dataclass
from typing import Self

from headrace_core.errors import BadInput
from manifests.stores.gguf import is_gguf
from manifests.stores.store import StoreUri, StoreVolume, percent_decode


@dataclass(frozen=True)
class ClaimUri(StoreUri):
    """A folder in a PersistentVolumeClaim: `pvc://CLAIM/PATH`."""

    schemes = ("pvc",)
    reader = "serve.weights.folder:refuse_claim"

    claim: str
    path: str

    @classmethod
    def parse(cls, scheme: str, location: str) -> Self:
        claim, _, path = location.partition("/")
        if not re.fullmatch(r"[a-z0-9][-a-z0-9.]*", claim) or ".." in path.split("/"):
            text = f"{scheme}://{location}"
            raise BadInput(f"{text!r} names no folder of a claim; write pvc://CLAIM/PATH")
        return cls(claim, path.strip("/"))

    def volume(self) -> StoreVolume:
        source = {"persistentVolumeClaim": {"claimName": self.claim, "readOnly": True}}
        # A file is reached through its folder: mounted alone, it would lose its name.
        return StoreVolume(source, self.path.removesuffix(self.gguf_name).rstrip("/"))

    @property
    def gguf_name(self) -> str:
        """Returns the name of the GGUF file at the end of the address, or "" for a folder."""
        return self.path.rpartition("/")[2] if is_gguf(self.path) else ""


@dataclass(frozen=True)
class FolderUri(StoreUri):
    """A local folder: `file://PATH`, or a plain path."""

    schemes = ("file",)
    reader = "serve.weights.folder:FolderSource"

    path: str

    @classmethod
    def parse(cls, scheme: str, location: str) -> Self | None:
        if not location:
            return None
        return cls(re.sub(r"^localhost(?=/)", "", percent_decode(location)))
