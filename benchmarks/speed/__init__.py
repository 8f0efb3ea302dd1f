"""Measures Headrace's speed beside its fastest peers.

Each row of the benchmark is a module whose `measure(runs, scratch)` yields `Figure`s. The first
line of that module's docstring is printed as the row's title.
"""
