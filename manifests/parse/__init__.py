"""Parses the pieces that manifests of any kind are made of."""
