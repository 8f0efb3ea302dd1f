"""Holds the parts of `headrace up`: the process supervisor and the manifest watcher."""
