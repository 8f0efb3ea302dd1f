"""Shares weights and compile caches between replicas that have the same rights to a model.

The autoscaler tells each replica a key and its siblings' addresses. Replicas that pull the same
model exchange reports, so that one of them reads each range from the store and the rest read it
from a sibling.
"""
