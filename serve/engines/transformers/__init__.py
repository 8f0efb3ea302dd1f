"""Runs a Hugging Face model under the native batching loop. `engine` and `task` need no torch."""
