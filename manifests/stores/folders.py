"""Describes the stores whose weights are used in place: a claim, and a local folder."""

import re
from dataclasses import dataclass
from typing import Self

from headrace_core.errors import BadInput
from manifests.stores.store import StoreUri, StoreVolume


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
        return StoreVolume(source, self.path)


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
        return cls(re.sub(r"^localhost(?=/)", "", _percent_decode(location)))


def _percent_decode(text: str) -> str:
    """Decodes `%20` and its like. An import contract keeps `urllib` out of this package."""
    return re.sub(
        r"(?:%[0-9a-fA-F]{2})+",
        lambda escapes: bytes.fromhex(escapes[0].replace("%", "")).decode(errors="replace"),
        text,
    )
