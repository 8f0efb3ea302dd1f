import pytest

from headrace_core.kube.objects import MalformedData, decode_secret


def test_a_secret_s_entries_are_decoded_and_string_data_wins():
    secret = {
        "data": {"wrapped": "aGVs\nbG8=\n", "both": "b2xk"},
        "stringData": {"both": "new", "number": 5, "switch": True},
    }
    expected = {"wrapped": b"hello", "both": b"new", "number": b"5", "switch": b"true"}
    assert decode_secret(secret) == expected


@pytest.mark.parametrize(
    "secret", [{"data": {"a": "hunter2!"}}, {"data": "hunter2"}, {"stringData": {"a": ["hunter2"]}}]
)
def test_a_malformed_secret_is_refused_without_quoting_it(secret):
    with pytest.raises(MalformedData) as refused:
        decode_secret(secret)
    assert "hunter2" not in str(refused.value)
