"""Compares scaling to a latency objective with the best fixed scaleTarget, found in hindsight."""
