"""Headrace serves LLMs from KServe manifests and scales them by request concurrency."""

from manifests.errors import BadInput, HeadraceError

__all__ = ["BadInput", "HeadraceError"]
