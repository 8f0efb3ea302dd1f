"""One round of the chaos benchmark."""

import pytest

from benchmarks.chaos.run import run_chaos


@pytest.mark.heavy
def test_one_round_of_every_fault_loses_no_stream(tmp_path):
    outcome = run_chaos(tmp_path, seed=1, streams=0)
    assert outcome.failures == []
    assert len(outcome.faults) == 7
    assert outcome.resumed
