"""Real servers and models for the tests to run against."""

import os
from pathlib import Path

TESTBED = Path(os.environ.get("HEADRACE_TESTBED") or Path.home() / ".cache" / "headrace-testbed")
PROJECT = Path(__file__).parents[2]
