"""Reads KServe's InferenceService."""
