"""Turns each kind of manifest into a `ServiceSpec`."""
