"""The settings under which the official vLLM runs without a GPU."""

import pytest

from tests.testbed import PROJECT, TESTBED

COMMAND = TESTBED / "vllm" / "bin" / "vllm"
FLAGS = [
    "--enforce-eager",
    "--distributed-executor-backend=uni",
    "--no-async-scheduling",
    "--worker-cls=tests.testbed.vllm_worker.Worker",
]
CPU_ENV = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}


def environment():
    """Returns the variables that make a replica use the testbed's vLLM, or skips the test."""
    if not COMMAND.exists():
        pytest.skip("needs vLLM: tests/testbed/install.sh vllm")
    return CPU_ENV | {
        "HEADRACE_VLLM": str(COMMAND),
        "VLLM_CACHE_ROOT": str(TESTBED / "vllm-cache"),
        "PYTHONPATH": str(PROJECT),
    }


def gguf_environment():
    """Does the same for a vLLM that has its plugin for GGUF files."""
    plugin = TESTBED / "vllm-gguf"
    if not plugin.exists():
        pytest.skip("needs vLLM's GGUF plugin: tests/testbed/install.sh vllm-gguf")
    return environment() | {"PYTHONPATH": f"{PROJECT}:{plugin}"}


def cpu_build_environment():
    """Does the same for a third party's build, whose real CPU kernels two ranks need."""
    folder = TESTBED / "vllm-cpu"
    if not (folder / "installed").exists():
        pytest.skip("needs a CPU build of vLLM: tests/testbed/install.sh vllm-cpu")
    return {
        "HEADRACE_VLLM": str(folder / "bin" / "vllm"),
        "PYTHONPATH": str(PROJECT),
        "VLLM_CPU_KVCACHE_SPACE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "OMP_NUM_THREADS": "1",
    }
