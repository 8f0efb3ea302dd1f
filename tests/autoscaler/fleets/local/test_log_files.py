"""Tests that a local replica's log is bounded, and keeps its latest lines."""

from autoscaler.fleets.local.log_files import KEPT_BYTES, MAX_LOG_BYTES, read_tail, rotate_if_full


def test_a_log_stays_bounded_while_its_replica_writes(tmp_path):
    log, line = tmp_path / "replica.log", b"x" * 999 + b"\n"
    with log.open("ab", buffering=0) as replica:
        for _ in range(30):
            replica.write(line * 1000)
            rotate_if_full(log)
            assert sum(f.stat().st_size for f in tmp_path.iterdir()) <= MAX_LOG_BYTES + KEPT_BYTES
        replica.write(b"the cause\n")
    assert read_tail(log) == line * (KEPT_BYTES // len(line)) + b"the cause\n"
