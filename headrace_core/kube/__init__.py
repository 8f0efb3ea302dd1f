"""Talks to Kubernetes: the client, the informer, the work queue and leader election."""
