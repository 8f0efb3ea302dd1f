"""Describes the Hugging Face Hub as a store."""

import re
from dataclasses import dataclass
from typing import Self

from headrace_core.errors import BadInput
from headrace_core.kube.objects import Object
from manifests.stores.gguf import is_gguf
from manifests.stores.store import Credentials, StoreUri, entry_names, secret_variable


def _find_token(account: Object, secrets: list[Object]) -> Credentials:
    """Takes HF_TOKEN from the first Secret that has it, if one does."""
    for secret in secrets:
        if "HF_TOKEN" in entry_names(secret):
            return Credentials((secret_variable("HF_TOKEN", secret, "HF_TOKEN"),))
    return Credentials()


@dataclass(frozen=True)
class HubUri(StoreUri):
    """A model on the Hugging Face Hub: `hf://OWNER/MODEL[/FILE.gguf][:REVISION]`."""

    schemes = ("hf",)
    reader = "serve.weights.hub:HubSource"
    credentials = _find_token

    repository: str
    revision: str
    gguf_path: str = ""  # the one model to take of a repository that has many

    @classmethod
    def parse(cls, scheme: str, location: str) -> Self:
        repository, _, revision = location.rstrip("/").partition(":")
        gguf_path = ""
        if is_gguf(repository) and repository.count("/") > 1:
            owner, model, gguf_path = repository.split("/", 2)
            repository = f"{owner}/{model}"
        if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", repository, re.ASCII):
            text = f"{scheme}://{location}"
            raise BadInput(f"{text!r} names no model; write hf://OWNER/MODEL[:REVISION]")
        return cls(repository, revision or "main", gguf_path)

    def __str__(self) -> str:
        path = f"/{self.gguf_path}" if self.gguf_path else ""
        return f"hf://{self.repository}{path}:{self.revision}"
