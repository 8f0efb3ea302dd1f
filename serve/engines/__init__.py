"""Holds the engines, which turn a request into tokens: vLLM, transformers and others."""
