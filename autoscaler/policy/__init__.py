"""How many replicas a service should have. It does no I/O and is given the time."""
