"""Tests the key and the folders of vLLM's compile cache."""

import os
from dataclasses import replace

import pytest

from serve.engines.engine import EngineSettings
from serve.engines.vllm.compile_cache import cache_key, open_cache
from tests.serve.engines.test_vllm import script

SETTINGS = EngineSettings("m", ("--dtype=half", "--lora-modules", "a=/run/one/adapter"), gpus=1)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Gives a function that sets the GPU and the packages, and returns vLLM's command."""
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")

    def install(gpu="H100, 580.1", vllm="0.33.0", torch="2.14.0", rich="1"):
        script(tmp_path / "bin/nvidia-smi", f"echo '{gpu}'")
        root = tmp_path / f"{vllm}-{torch}-{rich}"
        for name in (f"vllm-{vllm}", f"torch-{torch}", f"rich-{rich}"):
            (root / f"lib/python3.12/site-packages/{name}.dist-info").mkdir(
                parents=True, exist_ok=True
            )
        return str(root / "bin/vllm")

    return install


def test_the_key_changes_with_all_that_a_compilation_depends_on_and_nothing_else(install):
    def key(settings=SETTINGS, weights="w", variables=None, **machine):
        return cache_key(install(**machine), settings, weights, variables or {})

    different = [
        key(),
        key(weights="other"),
        key(vllm="0.34.0"),
        key(torch="2.15.0"),
        key(gpu="A100, 580.1"),
        key(gpu="H100, 590.0"),
        key(replace(SETTINGS, args=("--dtype=bfloat16", *SETTINGS.args[1:]))),
        key(replace(SETTINGS, gpus=2)),
        key(replace(SETTINGS, rank=1, hosts=("a", "b"))),
        key(variables={"VLLM_USE_DEEP_GEMM": "1"}),
    ]
    assert len(set(different)) == len(different)
    moved = (*SETTINGS.args[:2], "a=/run/two/adapter")
    same = [
        key(rich="2"),
        key(replace(SETTINGS, served_name="other", args=moved)),
        key(variables={"VLLM_HOST_IP": "10.0.0.2", "HOSTNAME": "pod"}),
    ]
    assert set(same) == {key()}


def test_the_least_recently_used_caches_are_removed(install, cache_home):
    roots = []
    for number in range(40):
        cache, _ = open_cache(
            install(), SETTINGS, "used again" if number % 10 == 0 else str(number)
        )
        roots.append(cache.folders["compiled"])
        os.utime(roots[-1], (number, number))
        (roots[-1] / "modelinfos" / f"{number}.json").touch()
    assert set((cache_home / "headrace/compiled").iterdir()) == set(roots) - set(roots[1:6])
    assert len(list((cache_home / "headrace/vllm/modelinfos").iterdir())) == 40


def test_a_folder_that_the_user_has_moved_is_left_alone(install, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", "/mine")
    monkeypatch.setenv("TRITON_CACHE_DIR", "/mine/too")
    cache, variables = open_cache(install(), SETTINGS, "w")
    assert (variables, set(cache.folders)) == ({}, {"flashinfer", "cuda"})
