"""Decides how many replicas a service should have. It does no I/O and is given the time.

policy.py runs the stages in turn: demand.py, recommend.py and stabilize.py. Every number that they
use is in config.py, and reasons.py words the result. objective/ learns the target of a service that
has a latency objective, and has its own numbers.
"""
