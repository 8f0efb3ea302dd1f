"""Runs replicas as pods. This is the Kubernetes operator; start with fleet.py."""
