import base64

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
    assert bool(access.keys) != bool(access.problem)
    assert access.keys is not None and "hush" not in access.problem


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"# none yet\n", "keys.txt holds no key"),
        (b"a\nb priority=urgent", "keys.txt, line 2: expected a key, then priority=high"),
        (b"priority=high", "line 1: expected a key"),
        ("a".encode("utf-16"), "line 1: a key is at most 512 ASCII characters"),
        ("\n".join(map(str, range(MAX_KEYS + 1))).encode(), "limit of 1,000 keys"),
    ],
    ids=range(5),
)
def test_a_bad_list_closes_the_service(content, message):
    access = read_access(FROM_FILE, dict, content)
    assert access.keys == () and message in access.problem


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
