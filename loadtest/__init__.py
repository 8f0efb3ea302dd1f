"""Workloads, the load generator, the simulator, peer policies and reports."""
