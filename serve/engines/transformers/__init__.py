"""Runs a Hugging Face model under the native batching loop. Only `engine` imports without torch."""
