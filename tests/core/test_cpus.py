"""Tests that the CPU count heeds the affinity and the quotas of both versions of cgroups."""

import os
import subprocess
import sys

import pytest

from headrace_core import cpus

V1 = "4:memory:/other\n3:cpuset:/other\n2:cpu,cpuacct:/pods/mine\n0::/\n"


def v1_files(folder, quota_us):
    return {f"{folder}/cpu.cfs_quota_us": quota_us, f"{folder}/cpu.cfs_period_us": 100_000}


@pytest.mark.parametrize(
    ("membership", "files", "quotas"),
    [
        ("0::/\n", {"cpu.max": "150000 100000\n"}, [1.5]),
        ("0::/\n", {"cpu.max": "max 100000\n"}, []),
        ("0::/a/b\n", {"a/b/cpu.max": "max 100000", "a/cpu.max": "25000 50000"}, [0.5]),
        (V1, v1_files("cpu,cpuacct/pods/mine", 300_000) | v1_files("cpu,cpuacct", -1), [3]),
        (V1, v1_files("cpu", 200_000), [2]),  # a container's own cgroup, mounted as the root
        (V1, v1_files("cpu/other", 200_000), []),
        ("0::/\n", {"cpu.max": "1 0"}, []),
        ("nonsense", {}, []),
        (None, {}, []),
    ],
)
def test_quotas_are_read_from_the_cgroup_and_its_ancestors(tmp_path, membership, files, quotas):
    texts = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (texts | ({"proc/self/cgroup": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert list(cpus.cgroup_quotas(tmp_path)) == quotas


def test_a_part_of_a_cpu_counts_as_one(monkeypatch):
    monkeypatch.setattr(cpus, "cgroup_quotas", lambda root: [64, 0.1])
    assert cpus.available_cpus() == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has an affinity")
def test_a_process_that_is_pinned_to_one_cpu_counts_one():
    script = (
        f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}]); "
        "from headrace_core.cpus import available_cpus; print(available_cpus())"
    )
    assert subprocess.check_output([sys.executable, "-c", script]) == b"1\n"
