"""Injects faults that overlap into a system that is answering requests, and checks every answer."""
