import base64
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from autoscaler.api_keys import MAX_KEYS, parse_keys, read_access
from headrace.local.key_files import DEBOUNCE_POLLS
from headrace.local.manifest_watcher import ManifestWatcher
from manifests.kinds.inference_service.api_key_sources import (
    API_KEYS_FILE_ANNOTATION,
    API_KEYS_SECRET_ANNOTATION,
)
from manifests.spec import KeySources
from serve.protocol import ApiKey, token_digest
from tests.testbed.product import manifest, write

FROM_FILE = KeySources(file="keys.txt")
FROM_SECRET = {"annotations": {API_KEYS_SECRET_ANNOTATION: "keys"}}


def keys(*texts, priority="normal"):
    return tuple(ApiKey(digest=token_digest(text), priority=priority) for text in texts)


def secret(**entries):
    return {"kind": "Secret", "metadata": {"name": "keys"}, "stringData": entries}


@given(
    st.lists(
        st.tuples(
            st.from_regex(r"[\w$][!-~]{0,9}", fullmatch=True).filter(str.isascii),
            st.sampled_from(["", "low", "high"]),
        ),
        max_size=4,
    ),
    st.sampled_from(["", "\ufeff"]),
    st.sampled_from(["\n", "\r\n", " \t\n\n", "  # für Ann\n# all\r\n"]),
)
def test_a_list_reads_the_same_however_it_is_saved(listed, byte_order_mark, ending):
    lines = [f"{key}\tpriority={level}" if level else f"{key}\t" for key, level in listed]
    text = byte_order_mark + ending.join(lines)
    expected = [keys(key, priority=level or "normal")[0] for key, level in listed]
    assert list(parse_keys(text.encode(), "")) == expected


@given(st.binary(max_size=20), st.binary(max_size=20))
def test_any_bytes_give_keys_or_close_the_service_without_quoting_them(before, after):
    access = read_access(FROM_FILE, dict, before + b"sk-hush" + after)
    assert access.keys or access.problem
    assert access.keys is not None and "hush" not in access.problem


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"# none yet\n", "keys.txt holds no key"),
        (b"\nb priority=urgent", "keys.txt, line 2: priority must be high"),
        (b"priority=high", "line 1: expected a key"),
        ("a".encode("utf-16"), "line 1: a key is at most 512 ASCII characters"),
        ("\n".join(map(str, range(MAX_KEYS + 1))).encode(), "limit of 1,000 keys"),
    ],
    ids=range(5),
)
def test_a_bad_list_closes_the_service(content, message):
    access = read_access(FROM_FILE, dict, content)
    assert access.keys == () and message in access.problem


def test_a_line_carries_a_name_limits_and_an_expiry():
    line = b"sk-a name=s\xc3\xb6k rpm=600 tpm=200,000 concurrency=20 daily-tokens=5_000_000"
    (key,) = parse_keys(line + b" expires=2027-06-30 priority=low", "")
    assert (key.name, key.limits, key.priority) == ("sök", (600, 200_000, 20, 5_000_000), "low")
    midnight_s = datetime(2027, 7, 1, tzinfo=UTC).timestamp()
    assert (key.has_expired(midnight_s - 1), key.has_expired(midnight_s)) == (False, True)
    (timed,) = parse_keys(b"sk-a expires=2027-07-01T02:00+02:00", "")
    assert timed.expires_s == midnight_s


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("rpm=many", "rpm must be a whole number"),
        ("rpm=-1", "rpm must be a whole number"),
        ("tpm=0", "above 0"),
        ("rpm=1 rpm=2", "rpm is given twice"),
        ("daily_tokens=5", "write daily-tokens=VALUE"),
        ("sk-hush-too", "word 2 is not an option"),
        ("name=", "name must be"),
        ("name=a\x1b[2J", "printable"),
        ("expires=2027-02-30", "expires must be a date"),
    ],
)
def test_a_malformed_line_is_reported_and_spoils_no_other_key(options, message):
    access = read_access(FROM_FILE, dict, f"first\nsk-hush {options}\nlast".encode())
    assert access.keys == keys("first", "last")
    assert "keys.txt, line 2" in access.problem and message in access.problem
    assert "hush" not in access.problem


def test_a_secret_gives_every_entry_or_the_one_that_is_named():
    mixed = secret(b="two\nthree") | {"data": {"a": base64.b64encode(b"one\n").decode()}}

    def access(entry, body=mixed):
        return read_access(KeySources(secrets=(("keys", entry),)), lambda name: body)

    assert access("").keys == keys("one", "two", "three")
    assert access("a").keys == keys("one")
    assert "has no entry c" in access("c").problem
    assert "needs base64" in access("", {"data": {"a": "sk-plain"}}).problem
    assert "needs text in each entry" in access("", secret(a=["one"])).problem


def access_after_polls(watcher):
    """Polls until the files count as unchanged, and returns the first service's access."""
    for _ in range(DEBOUNCE_POLLS + 3):
        watcher.poll()
    return watcher.served[0].access


def test_a_key_file_is_reloaded_but_not_while_it_is_being_written(tmp_path):
    body = manifest(metadata={"annotations": {API_KEYS_FILE_ANNOTATION: "keys.txt"}})
    watcher, file = ManifestWatcher([write(tmp_path / "demo.yaml", body)]), tmp_path / "keys.txt"
    assert "keys.txt cannot be read" in access_after_polls(watcher).problem
    file.write_text("first")
    assert access_after_polls(watcher).keys == keys("first")
    for part in ("", "sec", "second"):
        file.write_text(part)
        assert not any(watcher.poll() for _ in range(DEBOUNCE_POLLS))
    assert access_after_polls(watcher).keys == keys("second")
    file.unlink()
    assert access_after_polls(watcher).keys == ()


def test_a_refused_edit_closes_a_service_only_if_it_asks_for_other_keys(tmp_path):
    watcher = ManifestWatcher([file := write(tmp_path / "demo.yaml", manifest())])
    write(file, manifest(metadata=FROM_SECRET, minReplica=1), secret(a="one"))
    assert "an edit that asks for keys is refused" in access_after_polls(watcher).problem
    file.write_text("spec: [")
    assert access_after_polls(watcher).keys == ()
    write(file, manifest(metadata=FROM_SECRET))
    assert (
        "the Secret keys of default is not among the manifests"
        in access_after_polls(watcher).problem
    )
    for typo in ({}, {"minReplica": 1}):
        write(file, manifest(metadata=FROM_SECRET, **typo), secret(a="one"))
        assert access_after_polls(watcher).keys == keys("one")


def test_a_key_is_revoked_by_a_refused_edit_and_by_emptying_its_file(tmp_path):
    service = manifest(metadata={"annotations": {API_KEYS_SECRET_ANNOTATION: "keys"}})
    files = [write(tmp_path / "a.yaml", service), write(tmp_path / "b.yaml", secret(all="old"))]
    watcher = ManifestWatcher(files)
    write(files[1], secret(all="newer"), manifest("other", minReplica=2))
    assert access_after_polls(watcher).keys == keys("newer")
    files[1].write_text("")
    assert access_after_polls(watcher).keys == ()
