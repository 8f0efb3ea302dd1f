"""Holds the workloads, the load generator, the simulator, baseline policies and reports."""
