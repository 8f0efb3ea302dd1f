"""Plays the node of the test control plane: its kubelet, container runtime and kube-proxy.

A pod on the image `headrace` runs as a local process of this checkout, on a loopback address of
its own and under its own service account. Readiness probes, restarts and graceful deletion work.
Any other image cannot be pulled. There are no init containers, sidecars, liveness probes, hooks,
limits, logs, DNS or real volumes: a test that needs those belongs in tests/cluster.
"""
