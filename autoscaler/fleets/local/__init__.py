"""Runs replicas as processes on this machine, for `headrace up`."""
