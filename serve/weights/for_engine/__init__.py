"""Chooses the files of a source that an engine will open, and names the mistakes among them."""
