"""Describes a cluster's GPUs to the pool.

inventory.py watches the nodes, all pods, the quotas and the PriorityClasses, and counts the GPUs
that other pods leave. shapes.py works out where each revision's replicas can run.
"""
