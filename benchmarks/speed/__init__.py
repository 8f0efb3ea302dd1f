"""Headrace beside its fastest peers. A row is a module with `measure(runs, scratch)`.

That function yields `Figure`s, and the first line of the module's docstring is the row's title.
"""
