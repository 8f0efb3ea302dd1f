"""Prints what floods and large bodies cost. docs/reliability.md has the method.

python -m benchmarks.overload
"""

import tempfile
from pathlib import Path

from benchmarks.overload.bodies import measure_pauses
from benchmarks.overload.floods import run_floods
from tests.testbed import isolate

isolate()
with tempfile.TemporaryDirectory() as scratch:
    for pause in measure_pauses(Path(scratch)):
        print(
            f"{pause.body}: status {pause.status}; longest pause {pause.gateway_ms:.0f} ms "
            f"in the gateway, {pause.replica_ms:.0f} ms in the replica",
            flush=True,
        )
    for flood in run_floods(Path(scratch)):
        print(
            f"{flood.name}: peak {flood.peak_mib:.0f} MiB; the flood got {dict(flood.statuses)}, "
            f"and the caller with a key {dict(flood.keyed_statuses)}",
            flush=True,
        )
