"""The product's queue, balancer and policy against modelled replicas, in virtual time."""
