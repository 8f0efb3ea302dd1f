"""Runs Kubeflow's training jobs as gangs of ranks, on a cluster or on this machine.

`read` parses a manifest into a `Job`, and `lifecycle` decides what follows from its ranks' states.
`kubernetes` and `local` act on that, and `client` is the Python API. `runtimes` finds and reads the
template that a TrainJob names.
"""
