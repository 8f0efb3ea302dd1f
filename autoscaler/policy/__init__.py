"""Decides how many replicas a service should have. It does no I/O and is given the time.

Start at policy.py. scale_down_delay.py explains everything that delays a scale-down.
"""
