"""A manifest in, an autoscaled endpoint out, with a real model from a real S3 server."""

import subprocess
import sys

import pytest

from tests.testbed import PROJECT
from tests.testbed.product import headrace, manifest, up, write
from tests.testbed.streams import steady_streams

pytestmark = pytest.mark.heavy


def ask(system, model="demo"):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    answer = system.openai.chat.completions.create(model=model, messages=messages, temperature=0)
    return answer.choices[0].message.content


def test_it_follows_load_up_down_to_zero_and_back(bucket, real_model, tmp_path):
    uri = bucket.uri("models/smollm2")
    assert headrace("push", real_model, uri).returncode == 0
    scaling = {"uri": uri, "maxReplicas": 3, "scaleTarget": 2}
    file = write(tmp_path / "demo.yaml", manifest(minReplicas=1, **scaling))
    with up(file) as system:
        assert "Paris" in ask(system)
        sizes = []

        def note_size():
            status = system.status()
            sizes.append(max(status["desired"], status["ready"] + status["starting"]))
            return status["ready"]

        with steady_streams(system.openai, 7, "demo", max_tokens=24) as streams:
            system.wait_until(lambda: note_size() == 3, "three replicas")
            enough = len(streams.answers) + 21
            system.wait_until(lambda: note_size() and len(streams.answers) > enough)
            assert sizes[-1] == max(sizes) == 3
        assert streams.failures == []
        assert all(streams.answers)
        system.wait_for(ready=1, starting=0, draining=0, desired=1)

        write(file, manifest(minReplicas=0, **scaling))
        system.wait_for(ready=0, draining=0, desired=0)
        system.wait_until(lambda: system.processes(" serve ") == system.spares() != [], "a spare")
        assert "Paris" in ask(system)
        assert "1 -> 0 replicas: idle" in system.output


def test_with_no_file_it_serves_the_example_and_its_curl_works():
    with up() as system:
        system.wait_until(lambda: "curl" in system.output, "the curl command")
        assert "pulling weights" in system.output
        assert "loading the model" in system.output
        (curl,) = (line for line in system.output.splitlines() if "curl" in line)
        done = subprocess.run(curl, shell=True, capture_output=True, text=True)
        assert '"role":"assistant"' in done.stdout


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_it_runs_when_installed_outside_the_checkout(source, real_model, tmp_path):
    def run(*command, **options):
        subprocess.run(list(map(str, command)), check=True, **options)

    # A copy of the working tree, so that what is tested need not be committed yet.
    copy, env, elsewhere = tmp_path / "copy", tmp_path / "env", tmp_path / "elsewhere"
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-C", copy]
    run("git", "init", "--quiet", copy)
    run(*git, f"--work-tree={PROJECT}", "add", "--all")
    run(*git, "commit", "--quiet", "--no-gpg-sign", "--message=copy")
    run(*git, "checkout", "--quiet", "--", ".")
    run(sys.executable, "-m", "venv", env)
    pip = [env / "bin/pip", "--quiet"]
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, copy)
        (origin,) = (wheel.as_uri() for wheel in tmp_path.glob("*.whl"))
    else:
        origin = f"git+file://localhost{copy}"
    locked = ["--no-compile", "--constraint", PROJECT / "requirements.lock"]
    run(*pip, "install", *locked, f"headrace[transformers] @ {origin}")

    elsewhere.mkdir()
    (elsewhere / "serve.py").write_text("raise SystemExit('a file of the user was imported')")
    (example,) = env.glob("lib/*/site-packages/manifests/examples/smollm2.yaml")
    text = example.read_text().replace("hf://HuggingFaceTB/SmolLM2-135M-Instruct", str(real_model))
    (elsewhere / "model.yaml").write_text(text)
    with up("model.yaml", command=[env / "bin/headrace"], cwd=elsewhere) as system:
        assert "Paris" in ask(system, "smollm2")
