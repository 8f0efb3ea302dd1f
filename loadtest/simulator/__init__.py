"""Runs the product's own queue, balancer and scaler against modelled replicas, in virtual time."""
