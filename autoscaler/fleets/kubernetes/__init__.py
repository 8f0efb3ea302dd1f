"""Replicas as pods: the operator, and the commands that set a cluster up."""
