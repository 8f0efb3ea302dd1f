"""Runs replicas: as processes on this machine, or as pods in a cluster."""
