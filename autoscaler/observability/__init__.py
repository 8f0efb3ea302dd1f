"""Shows the autoscaler's work to people and to Prometheus. Nothing here affects a decision."""
