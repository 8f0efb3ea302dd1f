"""One round of the chaos benchmark."""

import pytest

from benchmarks.chaos.run import run_chaos


@pytest.mark.heavy
def test_one_round_of_every_fault_loses_no_request(tmp_path):
    outcome = run_chaos(tmp_path, seed=1, requests=0)
    assert outcome.failures == []
    assert len(outcome.faults) == 9
    assert outcome.overlapping
    assert outcome.resumed + outcome.retried
