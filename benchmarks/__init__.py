"""Holds the benchmarks. Each runs as `python -m benchmarks.NAME`, and uses the tests' servers."""
