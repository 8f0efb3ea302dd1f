import random
import shlex

import pytest

from headrace_core.errors import BadField
from manifests.kinds.llm_inference_service.shell_words import split_words


def split(text):
    return split_words(text, {"TWO": "--a 1", "EMPTY": ""}, "POD_IP".__eq__, ())


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("""--a '{"b": 1}' \\\n --c "d e" # note\n-f""", ["--a", '{"b": 1}', "--c", "d e", "-f"]),
        ('$TWO "$TWO" $(TWO)', ["--a", "1", "--a 1", "--a", "1"]),
        ("ip@${POD_IP} '$POD_IP'", ["ip@$(POD_IP)", "$POD_IP"]),
        ("${UNSET:-8} ${EMPTY:-9} $EMPTY ''", ["8", "9", ""]),
    ],
)
def test_quotes_and_variables_are_read_as_a_shell_reads_them(text, words):
    assert split(text) == words


@pytest.mark.parametrize("text", ["a; b", "a | b", "`id`", '"$(id -u)"', "$(id)", "a > b", "'a"])
def test_nothing_is_run(text):
    with pytest.raises(BadField):
        split(text)


def test_any_quoted_words_come_back():
    rng = random.Random(1)
    for _ in range(500):
        words = ["".join(rng.choices("a '\"\\$;#\n{}()`", k=rng.randrange(6))) for _ in range(3)]
        assert split(shlex.join(words)) == words
