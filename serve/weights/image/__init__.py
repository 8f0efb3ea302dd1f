"""Reads a model from the folder /models of a container image in a registry."""
