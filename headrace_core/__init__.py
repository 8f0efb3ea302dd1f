"""Holds what every other package builds on, and imports none of them."""
