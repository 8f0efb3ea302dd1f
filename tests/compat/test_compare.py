"""The comparison finds removals and changes, and lets additions pass."""

import pytest

from tests.compat.compare import ANY, breaks

OLD = {"name": "a", "message": ANY, "rows": [{"ready": 1}]}


def test_additions_are_no_breaks():
    rows = [{"ready": 0}, {"ready": 1, "gpus": 2}]
    assert breaks(OLD, {"name": "a", "message": "reworded", "rows": rows, "more": 1}) == []


@pytest.mark.parametrize(
    ("new", "expected"),
    [
        ({"name": "a", "rows": [{"ready": 1}]}, "/message is gone"),
        (OLD | {"name": "b"}, "/name was 'a', and is 'b'"),
        (OLD | {"name": ANY}, "/name was 'a', and is '<any>'"),
        (OLD | {"rows": [{"serving": 1}]}, "/rows[]/ready is gone"),
        (OLD | {"rows": []}, "/rows no longer has {'ready': 1}"),
        (OLD | {"rows": None}, "/rows was [{'ready': 1}], and is None"),
    ],
)
def test_a_removal_or_a_change_is_named(new, expected):
    assert breaks(OLD, new) == [expected]
