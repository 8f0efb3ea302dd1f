"""Tests that files are checked against their hashes, on their way in and in the cache."""

import base64
import hashlib
import io
import json
import shutil
import zlib

import pytest
from boto3.s3.transfer import TransferConfig
from hypothesis import given
from hypothesis import strategies as st

from headrace_core.errors import BadInput
from serve.weights import push as push_module
from serve.weights import ranges, verify
from serve.weights.audit import audit_cache
from serve.weights.cache import WeightCache
from serve.weights.fetch import model_weights, pull
from serve.weights.push import push
from serve.weights.s3_checksums import object_checksums
from serve.weights.source import Checksum
from serve.weights.verify import BadFile
from tests.serve.weights.test_cache import pull_to_cache
from tests.serve.weights.test_s3 import BIG, contents, ignore_progress
from tests.testbed.product import headrace

pytestmark = pytest.mark.heavy

PART_BYTES = 5 << 20  # the least that S3 allows


def safetensors(data):
    header = {"__metadata__": {}, "w": {"dtype": "U8", "data_offsets": [0, len(data)]}}
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


WEIGHTS = safetensors(b"weights")
MODEL = {"config.json": b"{}", "model.safetensors": WEIGHTS}


def flipped(data):
    return data[:-1] + bytes([data[-1] ^ 1])


def audits():
    return list(audit_cache(WeightCache.from_environment()))


def test_a_file_that_arrives_damaged_is_fetched_again(stub):
    answers = [(206, {}, flipped(WEIGHTS))]
    stub.objects = MODEL
    stub.fault = lambda name: name == "model.safetensors" and answers and answers.pop()
    weights = pull_to_cache(stub.URI)
    assert contents(weights.folder) == MODEL and set(weights.checks.values()) == {"md5"}
    assert sorted(stub.reads) == ["config.json", "model.safetensors", "model.safetensors"]


def test_a_file_that_is_always_damaged_reaches_nobody(stub, tmp_path, cache_home, monkeypatch):
    stub.objects, stub.etags = MODEL, {"model.safetensors": "1" * 32}
    with pytest.raises(BadFile, match=r"model\.safetensors .* each of 3 downloads: its md5 is"):
        pull_to_cache(stub.URI)
    with pytest.raises(BadFile, match="HEADRACE_S3_ETAG_IS_MD5=0"):
        pull(stub.URI, tmp_path / "out", ignore_progress)
    assert stub.reads.count("model.safetensors") == 6
    assert not list(cache_home.glob("**/models/*")) and not (tmp_path / "out").exists()
    monkeypatch.setenv("HEADRACE_S3_ETAG_IS_MD5", "0")
    assert pull_to_cache(stub.URI).checks["model.safetensors"] == "safetensors header"


def test_a_file_that_a_selector_reads_is_checked_too(stub):
    answers, seen = [(206, {}, b"[]")], []
    stub.objects = MODEL
    stub.fault = lambda name: name == "config.json" and answers and answers.pop()

    def select(files, source_name, read):
        seen.append(read(min(files)))
        return files

    with model_weights(stub.URI, ignore_progress, select=select):
        assert seen == [b"{}"] and not answers


def test_without_a_hash_the_header_or_the_size_is_checked_and_named(stub):
    stub.objects, stub.etags = MODEL, dict.fromkeys(MODEL, "1" * 32)
    stub.headers = {"x-amz-server-side-encryption": "aws:kms"}
    checks = pull_to_cache(stub.URI).checks
    assert checks == {"config.json": "size", "model.safetensors": "safetensors header"}
    assert verify.describe_checks(checks) == "1 by size, 1 by safetensors header"


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        (WEIGHTS[:-1], f"header needs {len(WEIGHTS)}"),
        (WEIGHTS + b"x", f"header needs {len(WEIGHTS)}"),
        (WEIGHTS[:20], "ends inside its safetensors header"),
        (bytes(100), "no safetensors header"),
        (WEIGHTS.replace(b"[", b"?"), "does not parse"),
    ],
)
def test_without_a_hash_a_file_that_belies_its_header_is_refused(stub, body, problem):
    stub.objects = MODEL | {"model.safetensors": body}
    stub.etags = {"model.safetensors": "no hash"}
    with pytest.raises(BadFile, match=problem):
        pull_to_cache(stub.URI)


def test_a_file_that_was_stored_cut_short_reaches_no_engine(stub, tmp_path):
    stub.objects = MODEL | {"model.safetensors": WEIGHTS[:-1]}
    pull(stub.URI, tmp_path / "out", ignore_progress)  # which is a true copy
    for uri in (stub.URI, str(tmp_path / "out")):
        with pytest.raises(BadInput, match=r"model\.safetensors of .* is cut short"):
            pull_to_cache(uri)


@pytest.mark.parametrize(
    ("algorithm", "method"),
    [(None, "md5 of parts"), ("CRC32", "crc32 of parts"), ("SHA256", "sha256 of parts")],
)
def test_another_tool_s_multipart_upload_is_checked(strict_bucket, tmp_path, algorithm, method):
    bucket = push_module.S3Bucket(push_module.parse_uri(strict_bucket.uri("m")))
    config = TransferConfig(multipart_threshold=PART_BYTES, multipart_chunksize=PART_BYTES)
    extra = {"ChecksumAlgorithm": algorithm} if algorithm else {}
    bucket.client.upload_fileobj(
        io.BytesIO(BIG * 2), strict_bucket.name, "m/a", extra, None, config
    )
    assert pull(strict_bucket.uri("m"), tmp_path / "out", ignore_progress).checks == {"a": method}


def checksum_header(algorithm, data):
    running = verify.new_hash(algorithm, len(data))
    running.update(data)
    return base64.b64encode(running.digest()).decode()


def test_a_crc64_checks_an_upload_whatever_its_parts(strict_bucket, tmp_path):
    """MinIO refuses a part whose CRC is wrong, and computes the whole object's by itself."""
    client, where = strict_bucket.server.client, {"Bucket": strict_bucket.name, "Key": "m/a"}
    upload = client.create_multipart_upload(**where, ChecksumAlgorithm="CRC64NVME")
    where["UploadId"], parts = upload["UploadId"], []
    for number, size in enumerate((PART_BYTES, PART_BYTES + 1, 7), 1):
        body = (BIG * 2)[:size]
        part = {"PartNumber": number, "ChecksumCRC64NVME": checksum_header("crc64nvme", body)}
        parts.append(part | {"ETag": client.upload_part(**where, **part, Body=body)["ETag"]})
    client.complete_multipart_upload(**where, MultipartUpload={"Parts": parts})
    pulled = pull(strict_bucket.uri("m"), tmp_path / "out", ignore_progress)
    assert pulled.checks == {"a": "crc64nvme"}


@pytest.mark.parametrize("algorithm", ["crc32c", "crc64nvme", "md5", "sha512"])
def test_under_sse_kms_s3_s_own_checksum_finds_damage(stub, algorithm):
    stub.objects = dict.fromkeys(MODEL, WEIGHTS)  # the stub gives every object the same headers
    stub.etags = dict.fromkeys(MODEL, "1" * 32)
    stub.headers = {
        "x-amz-server-side-encryption": "aws:kms",
        f"x-amz-checksum-{algorithm}": checksum_header(algorithm, WEIGHTS),
    }
    answers = [(206, stub.headers, flipped(WEIGHTS))]
    stub.fault = lambda name: name == "model.safetensors" and answers and answers.pop()
    weights = pull_to_cache(stub.URI)
    assert contents(weights.folder) == stub.objects and not answers
    assert weights.checks == dict.fromkeys(MODEL, algorithm)
    assert [audit.verified for audit in audits()] == [weights.checks]


def test_a_crc64_is_of_the_whole_object_though_the_server_does_not_say_so():
    headers = {"x-amz-checksum-crc64nvme": "AAAAAAAAAAE="}
    (checksum,) = object_checksums(23, f'"{"a" * 32}-3"', None, lambda _: headers)
    assert (checksum.algorithm, checksum.part_bytes) == ("crc64nvme", 0)


def test_a_server_s_wrong_checksums_can_be_set_aside_for_its_etags(stub, monkeypatch):
    stub.objects = MODEL
    stub.etags = {
        name: hashlib.md5(hashlib.md5(body).digest()).hexdigest() + "-1"
        for name, body in MODEL.items()
    }
    stub.headers = {"x-amz-checksum-crc64nvme": "AAAAAAAAAAE="}
    with pytest.raises(BadFile, match=r"its crc64nvme is .*HEADRACE_S3_CHECKSUMS=0"):
        pull_to_cache(stub.URI)
    monkeypatch.setenv("HEADRACE_S3_CHECKSUMS", "0")
    assert set(pull_to_cache(stub.URI).checks.values()) == {"md5 of parts"}


def test_an_unfinished_checkpoint_beside_a_model_stops_only_who_opens_it(stub):
    stub.objects = MODEL | {"checkpoint-5/model.safetensors": WEIGHTS[:-1]}
    assert contents(pull_to_cache(stub.URI).folder) == stub.objects
    with (
        pytest.raises(BadInput, match=r"checkpoint-5/model\.safetensors of .* is cut short"),
        model_weights(stub.URI, ignore_progress, opens_all=True),
    ):
        pass


def test_parts_of_unequal_sizes_give_no_hash_rather_than_a_wrong_one():
    def checksums(*sizes):
        def head(number):
            return {"content-length": str(sizes[number - 1] if number else sum(sizes))}

        return object_checksums(sum(sizes), f'"{"a" * 32}-{len(sizes)}"', None, head)

    assert [checksum.part_bytes for checksum in checksums(10, 10, 3)] == [10]
    assert checksums(10, 12, 3) == checksums(5, 10, 10) == []


def test_push_writes_hashes_that_a_pull_checks(strict_bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(ranges, "RANGE_BYTES", 1_000_001)
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a").write_bytes(BIG)
    uri, client = strict_bucket.uri("m"), strict_bucket.server.client
    push(str(tmp_path / "in"), uri, ignore_progress, ignore_progress)
    metadata = client.head_object(Bucket=strict_bucket.name, Key="m/a")["Metadata"]
    assert metadata == {
        "headrace-crc32": f"{zlib.crc32(BIG):08x}",
        "headrace-sha256": hashlib.sha256(BIG).hexdigest(),
    }
    assert pull(uri, tmp_path / "out", ignore_progress).checks == {"a": "crc32"}
    client.put_object(Bucket=strict_bucket.name, Key="m/a", Body=flipped(BIG), Metadata=metadata)
    with pytest.raises(BadFile, match="its crc32 is"):
        pull(uri, tmp_path / "out", ignore_progress)


def test_push_sends_the_md5_that_object_lock_requires(strict_bucket, tmp_path, monkeypatch):
    """MinIO checks each Content-MD5, but unlike AWS takes a locked upload that has none."""
    sent = []

    class Watched(push_module.S3Bucket):
        def __init__(self, *args):
            super().__init__(*args)
            self.client.meta.events.register(
                "before-send", lambda request, **_: sent.append(request)
            )

    monkeypatch.setattr(push_module, "S3Bucket", Watched)
    monkeypatch.setattr(push_module, "_PART_BYTES", PART_BYTES)
    (tmp_path / "small").write_bytes(b"x")
    (tmp_path / "in parts").write_bytes(BIG * 3)
    push(str(tmp_path), strict_bucket.uri("m"), ignore_progress, ignore_progress)
    uploads = [request for request in sent if request.method == "PUT"]
    assert len(uploads) == 3 and all("Content-MD5" in request.headers for request in uploads)


def test_the_command_removes_a_damaged_file_and_only_that_is_fetched_again(stub):
    stub.objects = MODEL
    weights = pull_to_cache(stub.URI)
    sound = headrace("cache", "verify")
    assert sound.returncode == 0 and "verified 2 by md5" in sound.stdout
    (weights.folder / "model.safetensors").write_bytes(flipped(WEIGHTS))
    damaged = headrace("cache", "verify", "--json")
    (audit,) = json.loads(damaged.stdout)
    assert damaged.returncode == 1 and audit["digest"] == weights.digest
    assert (list(audit["damaged"]), audit["verified"]) == (
        ["model.safetensors"],
        {"config.json": "md5"},
    )
    stub.reads.clear()
    assert contents(pull_to_cache(stub.URI).folder) == MODEL
    assert stub.reads == ["model.safetensors"]


def test_damage_is_found_in_the_cache_though_the_store_gave_no_hash(stub):
    stub.objects, stub.etags = MODEL, dict.fromkeys(MODEL, "no hash")
    (pull_to_cache(stub.URI).folder / "model.safetensors").write_bytes(flipped(WEIGHTS))
    (audit,) = audits()
    assert audit.verified == {"config.json": "crc32 of its download"}
    assert list(audit.damaged) == ["model.safetensors"]


def test_an_entry_of_the_released_version_is_verified_by_its_etags(stub):
    stub.objects = MODEL
    folder = pull_to_cache(stub.URI).folder
    shutil.rmtree(folder.parent / ranges.JOURNAL_FOLDER)
    assert set(pull_to_cache(stub.URI).checks.values()) == {"size", "safetensors header"}
    (folder / "config.json").write_bytes(b"[]")
    (audit,) = audits()
    assert (audit.verified, list(audit.damaged)) == ({"model.safetensors": "md5"}, ["config.json"])


@pytest.mark.parametrize("is_of_the_release", [False, True])
def test_sound_files_whose_etags_are_no_md5s_stay_in_the_cache(stub, is_of_the_release):
    stub.objects = MODEL | {"__init__.py": b""}
    stub.etags = dict.fromkeys(stub.objects, "1" * 32)
    stub.headers = {"x-amz-server-side-encryption": "aws:kms"}
    folder = pull_to_cache(stub.URI).folder
    if is_of_the_release:
        shutil.rmtree(folder.parent / ranges.JOURNAL_FOLDER)
    (audit,) = audits()
    assert not audit.damaged and contents(folder) == stub.objects


@pytest.mark.parametrize(
    ("algorithm", "check_value"),
    [("crc32", "cbf43926"), ("crc32c", "e3069283"), ("crc64nvme", "ae8b14860a799888")],
)
def test_a_crc_has_its_standard_check_value(algorithm, check_value):
    hasher = verify.Hasher(Checksum(algorithm, check_value), 9)
    for piece in (b"", b"1234", b"56789"):
        hasher.update(piece)
    assert hasher.finish().method == algorithm


@given(st.lists(st.binary(max_size=300), max_size=5))
def test_the_crc_of_a_file_follows_from_those_of_its_ranges(pieces):
    joined = verify.join_crc32((len(piece), zlib.crc32(piece)) for piece in pieces)
    assert joined == zlib.crc32(b"".join(pieces))


@given(st.lists(st.binary(min_size=1, max_size=20), min_size=1, max_size=5), st.integers(1, 30))
def test_a_hash_of_parts_does_not_depend_on_the_chunks(chunks, part_bytes):
    data = b"".join(chunks)
    parts = (data[start : start + part_bytes] for start in range(0, len(data), part_bytes))
    expected = hashlib.md5(b"".join(hashlib.md5(part).digest() for part in parts)).hexdigest()
    hasher = verify.Hasher(Checksum("md5", expected, part_bytes), len(data))
    for chunk in chunks:
        hasher.update(chunk)
    assert hasher.finish().method == "md5 of parts"


_JSON = st.recursive(
    st.none() | st.floats() | st.integers() | st.text(max_size=2),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["data_offsets", "w"]), inner)
    ),
    max_leaves=6,
)


@given(tensor=_JSON)
def test_no_header_breaks_the_check(tmp_path_factory, tensor):
    path, text = tmp_path_factory.getbasetemp() / "any.safetensors", json.dumps({"w": tensor})
    path.write_bytes(len(text).to_bytes(8, "little") + text.encode())
    try:
        verify.check_structure(path)
    except BadFile:
        return
    assert tensor["data_offsets"][1] is not None
