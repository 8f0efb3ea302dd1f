"""Keeps the old import path of two functions that have moved, until their importers follow."""

from manifests.kinds.inference_service.schema import validate_inference_service as validate
from manifests.parse.validation import validate_as

__all__ = ["validate", "validate_as"]
