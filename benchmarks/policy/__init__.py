"""Compares the scaling policy with Knative's, the HPA and Ray Serve's, in the simulator."""
