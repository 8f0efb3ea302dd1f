"""Keeps the old import path of helpers that have moved, until their importers follow."""

from tests.manifests.builders import account, secret

__all__ = ["account", "secret"]
