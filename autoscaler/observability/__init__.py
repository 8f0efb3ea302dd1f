"""What the autoscaler shows to people and to Prometheus. Nothing here steers anything."""
