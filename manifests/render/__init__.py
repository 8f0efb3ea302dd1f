"""Renders Kubernetes objects: a service's children, the CRD and the installation."""
