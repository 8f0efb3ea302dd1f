"""Measures the pool of GPUs: what it saves, and how long an allocation takes."""
