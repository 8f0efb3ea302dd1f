"""Streams under faults, with every answer checked."""
