"""Turns each of Kubeflow's kinds into ranks, with the variables and files that it promises."""
