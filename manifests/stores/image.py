"""Describes container registries as a store: an image there has the model in /models.

A node pulls the image with the pod's `imagePullSecrets`, so a replica there needs no credentials.
"""

import re
from dataclasses import dataclass, replace
from typing import Self

from headrace_core.errors import BadInput
from manifests.stores.store import StoreUri, StoreVolume

MODEL_FOLDER = "models"
DIGEST_PATTERN = r"sha256:[0-9a-f]{64}|sha512:[0-9a-f]{128}"
# Docker Hub goes by several names. Only the last serves the API.
DOCKER_HUB_HOSTS = ("docker.io", "index.docker.io", "registry-1.docker.io")
_FORM = "oci://REGISTRY/REPOSITORY:TAG"
_MAX_NAME_CHARACTERS = 255
_HOST = r"([a-zA-Z0-9-]{1,63}(\.[a-zA-Z0-9-]{1,63})*|\[[0-9a-fA-F:]+\])(:(?P<port>[0-9]{1,5}))?"
_NAME_PART = r"[a-z0-9]+(([._]|__|-+)[a-z0-9]+)*"


@dataclass(frozen=True)
class ImageUri(StoreUri):
    """A model image: `oci://REGISTRY/REPOSITORY:TAG`, or with `@DIGEST`."""

    schemes = ("oci", "oci+native")
    reader = "serve.weights.image.source:ImageSource"

    registry: str  # empty for a short name, which a node completes
    repository: str
    tag: str = ""
    digest: str = ""
    native: bool = False  # a pod mounts it as an image volume, and does not run it as a sidecar

    @classmethod
    def parse(cls, scheme: str, location: str) -> Self:
        # No message repeats the address, which may hold a password.
        if re.match(r"https?://", location):
            raise BadInput(f"an image's address has only one scheme; write {_FORM}")
        name, has_digest, digest = location.rstrip("/").partition("@")
        if "/" in digest:
            raise BadInput(
                "an image's address takes no login; name a Secret in imagePullSecrets, "
                "or run `docker login`"
            )
        if has_digest and not re.fullmatch(DIGEST_PATTERN, digest):
            raise BadInput("the image's digest is wrong; write @sha256: and 64 hexadecimal digits")
        name, tag = _split_tag(name)
        if len(name) > _MAX_NAME_CHARACTERS:
            raise BadInput(f"the image's name is over the limit of {_MAX_NAME_CHARACTERS} letters")
        registry, repository = _split_registry(name)
        if not re.fullmatch(f"{_NAME_PART}(/{_NAME_PART})*", repository):
            raise BadInput(
                f"the address names no image; write {_FORM}, with a lowercase repository"
            )
        return cls(registry, repository, tag, digest, native=scheme == "oci+native")

    @property
    def name(self) -> str:
        """Returns the image's name without a tag or a digest."""
        return f"{self.registry}/{self.repository}".removeprefix("/")

    @property
    def image(self) -> str:
        """Returns the reference as a pod's `image` has it."""
        return self.name + (self.tag and f":{self.tag}") + (self.digest and f"@{self.digest}")

    def completed(self) -> Self:
        """Returns the address at which the API has the image. A short name is Docker Hub's."""
        if self.registry not in ("", *DOCKER_HUB_HOSTS):
            return self
        repository = self.repository if "/" in self.repository else f"library/{self.repository}"
        return replace(self, registry=DOCKER_HUB_HOSTS[-1], repository=repository)

    def volume(self) -> StoreVolume | None:
        if not self.native:
            return None
        return StoreVolume({"image": {"reference": self.image}}, MODEL_FOLDER)

    def __str__(self) -> str:
        return f"oci://{self.image}"


def _split_tag(text: str) -> tuple[str, str]:
    name, colon, tag = text.rpartition(":")
    if not colon or "/" in tag:  # then the colon is a port's
        return text, ""
    if not re.fullmatch(r"\w[\w.-]{0,127}", tag, re.ASCII):
        raise BadInput("the image's tag is wrong; it has 1 to 128 letters, digits, _, . and -")
    return name, tag


def _split_registry(name: str) -> tuple[str, str]:
    """Splits off the first part if it is a host, which container runtimes tell by its form."""
    first, slash, rest = name.partition("/")
    if not slash or not (first == "localhost" or "." in first or ":" in first):
        return "", name
    host = re.fullmatch(_HOST, first)
    if not host or not 0 < int(host["port"] or 443) < 1 << 16:
        raise BadInput(f"the image's registry is no HOST or HOST:PORT; write {_FORM}")
    return first.lower(), rest
