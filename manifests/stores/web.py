"""Describes a web server as a store of one file, with the headers that KServe reads for it."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from headrace_core.errors import BadInput
from headrace_core.kube.objects import Object
from manifests.stores.store import (
    Credentials,
    StoreUri,
    decode_entry,
    entry_names,
    percent_decode,
    secret_variable,
)

HEADERS_SUFFIX = "-headers"  # after a host's name, it names the variable with that host's headers
_HOST_NAME = r"[a-zA-Z0-9][a-zA-Z0-9.-]{0,252}"
_FORM = "https://HOST/FILE"


def _find_headers(account: Object, secrets: list[Object]) -> Credentials:
    """Takes the headers of each host from the first Secret that names it."""
    env: dict[str, Object] = {}
    for secret in secrets:
        if {"https-host", "headers"} <= entry_names(secret):
            with suppress(ValueError, TypeError, KeyError):  # it may be another service's Secret
                host = decode_entry(secret, "https-host").decode().strip().lower()
                if match := re.fullmatch(rf"({_HOST_NAME})(:\d+)?", host):
                    name = match[1] + HEADERS_SUFFIX
                    env.setdefault(name, secret_variable(name, secret, "headers"))
    return Credentials(tuple(env.values()))


@dataclass(frozen=True)
class WebUri(StoreUri):
    """One file on a web server, a GGUF file or an archive: `https://HOST/FILE[#sha256=HEX]`."""

    schemes = ("https", "http")
    reader = "serve.weights.web:open_reader"
    credentials = _find_headers

    address: str  # the URL without its query
    query: str = field(default="", repr=False)  # it may hold a signature
    sha256: str = ""

    @classmethod
    def parse(cls, scheme: str, location: str) -> Self:
        # No message repeats the address, which may hold a password or a signature.
        location, has_fragment, fragment = location.partition("#")
        address, _, query = location.partition("?")
        host, _, path = address.partition("/")
        if "@" in host:
            raise BadInput(
                "an address takes no login; put an Authorization header in a Secret, "
                "with the keys https-host and headers"
            )
        server = re.fullmatch(rf"({_HOST_NAME}|\[[0-9a-fA-F:]+\])(:(?P<port>[0-9]{{1,5}}))?", host)
        if not server or int(server["port"] or 0) > 65535 or not location.isprintable():
            raise BadInput(f"the address is no URL; write {_FORM}")
        hub_page = re.fullmatch(r"huggingface\.co/([\w.-]+/[\w.-]+?)(\.git|/.*)?", address)
        if hub_page and not (hub_page[2] or "").startswith("/resolve/"):
            raise BadInput(f"weights cannot be read from a web page; write hf://{hub_page[1]}")
        if path.endswith(".git"):
            raise BadInput(
                "a git repository is not cloned; clone it with git-lfs, "
                "then run `headrace push FOLDER s3://BUCKET/PATH`"
            )
        if not path or path.endswith("/"):
            raise BadInput(
                f"a web server's folder cannot be listed; write {_FORM}, "
                "with a GGUF file or a tar or zip archive of the model"
            )
        if has_fragment and not re.fullmatch(r"sha256=[0-9a-fA-F]{64}", fragment):
            raise BadInput("the file's hash is wrong; write #sha256= and 64 hexadecimal digits")
        return cls(f"{scheme}://{address}", query, fragment.removeprefix("sha256=").lower())

    @property
    def file_name(self) -> str:
        return percent_decode(self.address).rpartition("/")[2]

    def __str__(self) -> str:
        return self.address
