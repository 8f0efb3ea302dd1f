"""Scales each service to its load. Start with loop.py: observe, recommend, reconcile."""
