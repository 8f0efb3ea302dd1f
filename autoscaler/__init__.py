"""The control loop: read the load, decide, and have a fleet act on it."""
