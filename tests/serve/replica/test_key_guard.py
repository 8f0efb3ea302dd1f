"""Tests that a replica which is given an API key does not start, whichever its engine."""

import pytest

from tests.testbed.product import headrace

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("engine", ["synthetic", "transformers", "vllm"])
def test_a_replica_refuses_a_key(tmp_path, monkeypatch, engine):
    (tmp_path / "c.yaml").write_text("api-key: sk-hush\n")
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).write_text("{}")
    (tmp_path / "vllm").write_text("#!/bin/sh\nexec sleep 1000\n")
    (tmp_path / "vllm").chmod(0o755)
    monkeypatch.setenv("HEADRACE_VLLM", str(tmp_path / "vllm"))
    serve = ["serve", tmp_path, "--port=0", f"--engine={engine}"]
    for result in (
        headrace(*serve, env={"VLLM_API_KEY": "sk-hush"}),
        headrace(*serve, "--", "--api_key=sk-hush"),
        headrace(*serve, "--", "--config", tmp_path / "c.yaml"),
    ):
        assert result.returncode == 2
        assert "keys are checked by the gateway" in result.stderr
        assert "hush" not in result.stderr
