"""Runs one model in one process, and owns its readiness, admission and drain for any engine."""
