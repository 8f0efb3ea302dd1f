"""What each of Kubeflow's kinds promises its ranks."""
