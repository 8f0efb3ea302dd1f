"""Runs `headrace up`: the supervisor and the manifest watcher."""
