"""Tests the values that the shared schema accepts."""

from headrace_core.units import parse_quantity


def test_quantities_are_parsed_as_kubernetes_does():
    amounts = [parse_quantity(text) for text in ("1Ki", "1k", "1.5Gi", "1e3", 2, "2000m")]
    assert amounts == [1024, 1000, 3 << 29, 1000, 2, 2]
