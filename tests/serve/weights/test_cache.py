"""Tests the weight cache, and the checks that come before a download."""

import errno
import json
import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace_core.errors import BadInput, HeadraceError
from serve.engines.hardware import require_memory
from serve.weights.fetch import model_weights
from serve.weights.fsync import UNSYNCED_MARKER
from serve.weights.selection import select_files, weight_bytes
from serve.weights.source import File, StoreUnreachable
from tests.serve.weights.test_s3 import BIG, contents, ignore_progress
from tests.testbed.waiting import wait_until

pytestmark = pytest.mark.heavy
PULL_SCRIPT = """
import sys
from serve.weights.fetch import model_weights
with model_weights(sys.argv[1], lambda *_: None) as weights:
    print(weights.folder, weights.digest)
"""


def put_model(bucket, name, weights=None, config=b"{}"):
    weights = weights or name.encode() + BIG
    bucket.put({f"{name}/config.json": config, f"{name}/model.safetensors": weights})
    return bucket.uri(name)


def pull_to_cache(uri):
    with model_weights(uri, ignore_progress) as weights:
        return weights


def test_processes_that_start_together_download_once(bucket, proxy):
    command = [sys.executable, "-c", PULL_SCRIPT, put_model(bucket, "m")]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(4)]
    assert len({process.communicate(timeout=300)[0] for process in processes}) == 1
    assert [process.returncode for process in processes] == [0] * 4
    assert len(BIG) < proxy.bytes_down < 1.1 * len(BIG)


def test_a_killed_download_is_never_visible_and_blocks_nobody(bucket, proxy, cache_home):
    uri = put_model(bucket, "m")
    proxy.faults = ["stall"]
    with subprocess.Popen([sys.executable, "-c", PULL_SCRIPT, uri]) as process:
        wait_until(lambda: not proxy.faults, "the download to stall")
        assert not list(cache_home.glob("**/models/*"))
        process.kill()
    assert contents(pull_to_cache(uri).folder)["model.safetensors"] == b"m" + BIG
    assert not list(cache_home.glob("**/partial/*"))


def test_what_had_not_reached_the_disk_at_a_power_cut_is_fetched_again(bucket):
    uri = put_model(bucket, "m")
    folder = pull_to_cache(uri).folder
    wait_until(
        lambda: not (folder.parent / UNSYNCED_MARKER).exists(), "the files to reach the disk"
    )
    (folder / "config.json").write_bytes(bytes(2))
    (folder.parent / UNSYNCED_MARKER).write_text("an earlier boot")
    assert contents(pull_to_cache(uri).folder)["config.json"] == b"{}"


def test_the_key_is_the_content_and_only_changed_objects_are_fetched(bucket, proxy):
    first = pull_to_cache(put_model(bucket, "a", BIG))
    assert pull_to_cache(put_model(bucket, "copy", BIG)) == first
    changed = pull_to_cache(put_model(bucket, "a", BIG, config=b"[]"))
    assert changed.digest != first.digest
    assert contents(changed.folder) == {"config.json": b"[]", "model.safetensors": BIG}
    assert proxy.bytes_down < 1.1 * len(BIG)


def test_the_size_limit_evicts_the_least_recently_used_but_nothing_in_use(bucket, monkeypatch):
    monkeypatch.setenv("HEADRACE_CACHE_SIZE", "10M")  # three of these models
    with model_weights(put_model(bucket, "pinned"), ignore_progress) as pinned:
        older, newer = (
            pull_to_cache(put_model(bucket, "older")),
            pull_to_cache(put_model(bucket, "newer")),
        )
        latest = pull_to_cache(put_model(bucket, "latest"))
        assert [w.folder.exists() for w in (pinned, older, newer, latest)] == [
            True,
            False,
            True,
            True,
        ]
        monkeypatch.setenv("HEADRACE_CACHE_SIZE", "1")
        over = pull_to_cache(put_model(bucket, "over"))
        assert [w.folder.exists() for w in (pinned, newer, latest, over)] == [
            True,
            False,
            False,
            True,
        ]


def test_a_damaged_entry_is_fetched_again(bucket):
    uri = put_model(bucket, "m")
    (pull_to_cache(uri).folder / "model.safetensors").write_bytes(b"cut")
    assert contents(pull_to_cache(uri).folder)["model.safetensors"] == b"m" + BIG


def test_the_cached_copy_serves_while_the_store_is_unreachable(bucket, proxy):
    uri = put_model(bucket, "m")
    first = pull_to_cache(uri)
    proxy.faults, proxy.fault_after_bytes = ["close"] * 100, 0
    assert pull_to_cache(uri) == first
    with pytest.raises(StoreUnreachable, match="did not answer"):
        pull_to_cache(bucket.uri("never-seen"))


def test_a_model_too_large_for_the_disk_is_refused_before_the_download(bucket, proxy, monkeypatch):
    small = pull_to_cache(put_model(bucket, "small", b"x"))
    usage = shutil.disk_usage("/")._replace(free=1 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(HeadraceError, match=r"not enough disk space .* 2\.9 MiB and 1\.0 MiB"):
        pull_to_cache(put_model(bucket, "m"))
    assert proxy.bytes_down < 10_000
    assert small.folder.exists()


def test_a_disk_that_fills_during_the_download_is_named(bucket, monkeypatch, cache_home):
    def full(fd):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(HeadraceError, match="the disk is full"):
        pull_to_cache(put_model(bucket, "m"))
    assert not list(cache_home.glob("**/*.safetensors"))


def test_a_model_too_large_for_memory_is_refused_before_the_download(bucket, proxy):
    def require_fit(files, source):
        require_memory(weight_bytes(files), [], limit_bytes=1 << 20)

    with (
        pytest.raises(HeadraceError, match=r"does not fit in memory: .* 2\.9 MiB"),
        model_weights(put_model(bucket, "m"), ignore_progress, require_fit),
    ):
        pass
    assert proxy.bytes_down < 10_000


def test_a_folder_that_is_no_model_is_refused_with_a_hint(bucket, tmp_path):
    put_model(bucket, "models/llama")
    with pytest.raises(BadInput, match=r"no config\.json; did you mean its folder llama/"):
        pull_to_cache(bucket.uri("models"))
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(BadInput, match=r"no \.safetensors"):
        pull_to_cache(str(tmp_path))
    with pytest.raises(BadInput, match="absent does not exist"):
        pull_to_cache(str(tmp_path / "absent"))


def test_a_local_folder_is_used_in_place(tmp_path):
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).write_text("x")
    assert pull_to_cache(tmp_path.as_uri()).folder == tmp_path


def test_a_version_1_entry_is_used_as_it_stands(bucket, cache_home):
    """The layout and the digest are a stored format: later releases must find this entry."""
    digest = "5fbca0038d8b9548ceb6fc5c90f83a0cfb11284ac75fb1e806f46331b3e9b5d0"
    entry = cache_home / "headrace/weights/v1/models" / digest
    (entry / "files").mkdir(parents=True)
    index = [
        ["config.json", 2, "99914b932bd37a50b983c5e7c90ae93b"],
        ["model.safetensors", 1, "9dd4e461268c8034f5c8564e155c67a6"],
    ]
    (entry / "index.json").write_text(json.dumps(index))
    (entry / "files/config.json").write_text("{}")
    (entry / "files/model.safetensors").write_text("x")
    assert pull_to_cache(put_model(bucket, "m", b"x")).folder == entry / "files"


@given(st.sets(st.text("a./", min_size=1, max_size=6), max_size=4))
def test_no_listing_leads_outside_its_folder(paths):
    try:
        files = select_files([File(path, 1, "") for path in paths], "source")
    except BadInput:
        return
    assert all(os.path.normpath(f"/root/{file.path}") == f"/root/{file.path}" for file in files)
