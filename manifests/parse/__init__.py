"""Parses the pieces that manifests of any kind are made of, for services and training jobs."""
