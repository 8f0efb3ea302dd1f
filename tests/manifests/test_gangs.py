"""Keeps the old import path of helpers that have moved, until their importers follow."""

from tests.manifests.builders import BEST, COREWEAVE, TPU_SLICE, env_of, gang, node

__all__ = ["BEST", "COREWEAVE", "TPU_SLICE", "env_of", "gang", "node"]
