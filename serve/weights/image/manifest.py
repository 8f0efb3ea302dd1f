"""Follows an image's index to the manifest for this machine, and lists that manifest's layers."""

import platform
from collections.abc import Callable
from typing import Annotated

import msgspec

from headrace_core.errors import BadInput
from headrace_core.text import abridge
from manifests.stores.image import DIGEST_PATTERN, ImageUri
from serve.weights.source import File, StoreUnreachable

_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}  # where an image's name is another
_MAX_NESTED_INDEXES = 4
_MAX_LAYERS = 1000


class _Platform(msgspec.Struct):
    os: str = ""
    architecture: str = ""

    def __str__(self) -> str:
        return f"{self.os}/{self.architecture}"


class _Descriptor(msgspec.Struct, rename="camel"):
    digest: Annotated[str, msgspec.Meta(pattern=rf"\A(?:{DIGEST_PATTERN})\Z")]
    size: Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
    media_type: str = ""
    platform: _Platform | None = None


class _Document(msgspec.Struct, rename="camel"):
    """An index, which has manifests, or a manifest, which has layers."""

    schema_version: int
    manifests: list[_Descriptor] | None = None
    layers: list[_Descriptor] | None = None


def machine_platform() -> str:
    """Returns the platform that a Linux container would have on this machine."""
    machine = platform.machine().lower()
    return f"linux/{_ARCHITECTURES.get(machine, machine)}"


def list_layers(uri: ImageUri, read_manifest: Callable[[str], bytes]) -> list[File]:
    """Returns the layers from the lowest up. A layer's version is its digest."""
    reference = uri.digest or uri.tag or "latest"
    for _ in range(_MAX_NESTED_INDEXES + 1):
        document = _decode(read_manifest(reference), uri)
        if not document.manifests:
            return _as_files(document.layers or [], uri)
        reference = _pick_platform(document.manifests, uri).digest
    raise BadInput(f"{uri} has indexes nested past the limit of {_MAX_NESTED_INDEXES}")


def _decode(body: bytes, uri: ImageUri) -> _Document:
    try:
        document = msgspec.json.decode(body, type=_Document)
    except msgspec.ValidationError as error:
        raise BadInput(f"{uri} has a malformed manifest: {error}") from None
    except (ValueError, msgspec.DecodeError, RecursionError):  # such as a proxy's page of HTML
        raise StoreUnreachable(
            f"cannot read {uri}: {uri.registry} did not answer as a registry does"
        ) from None
    if document.schema_version != 2:
        raise BadInput(f"{uri} has a manifest in a retired format; build and push it again")
    return document


def _pick_platform(manifests: list[_Descriptor], uri: ImageUri) -> _Descriptor:
    """Picks this machine's manifest, or else one that names no platform and so suits all."""
    wanted = machine_platform()
    suitable = [item for item in manifests if str(item.platform) == wanted]
    suitable += [item for item in manifests if item.platform is None]
    if suitable:
        return suitable[0]
    # Attestations are listed under the platform unknown/unknown.
    images = [item for item in manifests if str(item.platform) != "unknown/unknown"] or manifests
    offered = abridge(", ".join(str(item.platform) for item in images), 200)
    raise BadInput(
        f"{uri} has no image for {wanted}, only for {offered}; "
        f"name one by its digest, as in oci://{uri.name}@{images[0].digest}"
    )


def _as_files(layers: list[_Descriptor], uri: ImageUri) -> list[File]:
    if len(layers) > _MAX_LAYERS:
        raise BadInput(f"{uri} has more than the limit of {_MAX_LAYERS} layers")
    for layer in layers:
        if not layer.media_type.endswith(("tar", "gzip", "zstd")):
            raise BadInput(
                f"{uri} is no container image that can be read: it has a layer of the type "
                f"{abridge(layer.media_type, 100)!r}; build an image with the model in /models"
            )
    # A listing's digest is taken in the order of its paths, so those hold the layers' order.
    return [File(f"{index:04}", layer.size, layer.digest) for index, layer in enumerate(layers)]
