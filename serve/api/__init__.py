"""Defines the HTTP API that the gateway and the replicas share."""
