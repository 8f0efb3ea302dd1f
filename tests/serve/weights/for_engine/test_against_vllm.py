"""Compares the chosen weights with those that the installed vLLM's own loader finds."""

import json
import os
import subprocess

import pytest

from tests.serve.weights.for_engine.listings import CONSOLIDATED, SHARDED, SINGLE, TEXT, selected
from tests.testbed import vllm

FIND_WEIGHTS = """
import json, os, sys
from vllm.config.load import LoadConfig
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
def find(folder, load_format):
    loader = DefaultModelLoader(LoadConfig(load_format=load_format))
    return sorted(map(os.path.basename, loader._prepare_weights(folder, None, None, True, None)[1]))
print(json.dumps([find(*case) for case in json.load(sys.stdin)]))
"""
TRAINING = {"optimizer.pt": 1, "training_args.bin": 1, "checkpoint-1/model.safetensors": 1}
CASES = [
    (SINGLE | TRAINING | {"pytorch_model.bin": 1, "model_mtp.safetensors": 1}, "auto"),
    (SHARDED | {"model.safetensors": 1, "original/model.safetensors": 1}, "auto"),
    *((SHARDED | CONSOLIDATED, name) for name in ("auto", "hf", "mistral", "safetensors")),
    (CONSOLIDATED, "safetensors"),
    (TEXT | TRAINING | {"pytorch_model.bin": 1, "model.pt": 1}, "auto"),
    (TEXT | TRAINING | {"pytorch_model.bin": 1, "model.pt": 1}, "pt"),
    (SINGLE | {"pytorch_model.bin": 1}, "npcache"),
]


@pytest.mark.slow
def test_vllm_finds_in_the_whole_folder_exactly_the_weights_that_are_chosen(tmp_path):
    env, folders, chosen = os.environ | vllm.environment(), [], []
    for number, (contents, load_format) in enumerate(CASES):
        for path, content in contents.items():
            file = tmp_path / str(number) / path
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(content))
        folders.append((str(tmp_path / str(number)), load_format))
        paths = selected(contents, "vllm", f"--load-format={load_format}")
        chosen.append(sorted(path for path in paths if not path.endswith(".json")))
    command = [vllm.COMMAND.with_name("python"), "-c", FIND_WEIGHTS]
    output = subprocess.check_output(command, input=json.dumps(folders), text=True, env=env)
    assert json.loads(output.splitlines()[-1]) == chosen
