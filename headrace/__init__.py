"""Headrace serves LLMs from KServe manifests and scales them by request concurrency."""

from importlib import import_module
from typing import TYPE_CHECKING

from headrace_core.errors import BadInput, HeadraceError

if TYPE_CHECKING:
    from headrace.training.client import JobClient
    from headrace.training.status import JobStatus

__all__ = ["BadInput", "HeadraceError", "JobClient", "JobStatus"]


def __getattr__(name: str) -> object:
    """Imports `JobClient` and `JobStatus` on first use.

    They load the Kubernetes client, and every command imports this package and must start quickly.
    """
    if name in __all__:
        return getattr(import_module("headrace.training.client"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
