"""Reads and validates InferenceService manifests. Nothing here touches the network."""
