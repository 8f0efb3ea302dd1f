"""Injects faults into a system that is streaming answers, and checks every answer."""
