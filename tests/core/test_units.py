import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace_core.errors import BadInput
from headrace_core.units import parse_duration


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("500ms", 0.5), ("30", 30), (" 5 M ", 300), (".5h", 1800), ("1m30s", 90), ("2d", 172_800)],
)
def test_a_duration_is_read_in_seconds(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "s", "-1s", "1m30", "1e3", "5 minutes", "٣s", "1" * 13])
def test_what_is_no_duration_is_refused_by_name(text):
    with pytest.raises(BadInput, match="is not a duration"):
        parse_duration(text)


def test_where_a_unit_is_required_only_zero_may_lack_one():
    assert parse_duration("0", require_unit=True) == 0
    with pytest.raises(BadInput):
        parse_duration("60", require_unit=True)


@given(st.integers(0, 99), st.integers(0, 59), st.integers(0, 59))
def test_the_parts_of_a_duration_add_up(hours, minutes, seconds):
    assert parse_duration(f"{hours}h{minutes}m{seconds}s") == hours * 3600 + minutes * 60 + seconds


@given(st.text("0123456789.msdh -", max_size=12))
def test_any_text_is_a_duration_or_is_refused(text):
    try:
        assert parse_duration(text) >= 0
    except BadInput as error:
        assert repr(text) in str(error)
