"""Tests splitting a command line into flags."""

from hypothesis import given
from hypothesis import strategies as st

from manifests.parse.command_line import flag_value, split_flags


@given(st.lists(st.text("-=_a1 ", max_size=6)))
def test_splitting_flags_loses_nothing(args):
    assert [item for flag in split_flags(args) for item in flag.raw_args] == args


def test_the_last_value_of_a_flag_wins_in_any_spelling():
    assert flag_value(["--max_len=1", "--other", "--max-len", "2"], "max-len") == "2"
    assert flag_value(["--other"], "other") == ""
    assert flag_value(["--other"], "max-len") is None
