"""Training jobs as gangs of ranks, on a cluster or on this machine."""
