import json
import shlex

from typer.main import get_command

from headrace.cli.examples import EXAMPLES
from headrace.cli.main import app
from tests.testbed.product import headrace, manifest, write


def test_check_prints_json_alone(tmp_path):
    done = headrace("check", "--json", write(tmp_path / "m.yaml", manifest(scaleTarget=5)))
    (service,) = json.loads(done.stdout)
    assert service == {
        "name": "demo",
        "namespace": "default",
        "served_name": "demo",
        "storage_uri": "s3://models/demo",
        "min_replicas": 1,
        "max_replicas": 1,
        "scale_metric": "concurrency",
        "scale_target": 5,
        "adapters": [],
        "mounts": {},
        "canary_percent": None,
        "key_sources": [],
        "warnings": ["maxReplicas is unset, so this never grows past 1; set it to allow more"],
    }


def test_a_bad_manifest_is_one_line_and_exit_2(tmp_path):
    file = write(tmp_path / "m.yaml", manifest(minReplicas=3, maxReplicas=2))
    for command in ("check", "up"):
        done = headrace(command, file)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
        assert done.stderr.startswith(f"error: {file}:7: spec.predictor.minReplicas: 3 is above")


def test_a_manifest_s_text_stays_text(tmp_path):
    args = ["--model_name=[red]x[/bold]\x1b[2J"]
    done = headrace("check", write(tmp_path / "m.yaml", manifest(model={"args": args})))
    assert "[red]x[/bold][2J" in done.stdout


def test_pull_and_its_errors(bucket, tmp_path):
    bucket.put({"m/notes.txt": b"x"})
    done = headrace("pull", bucket.uri("m"), tmp_path / "out")
    assert (done.returncode, (tmp_path / "out/notes.txt").read_text()) == (0, "x")
    assert "is not a Hugging Face model" in done.stderr
    missing = headrace("pull", "s3://absent/m", tmp_path / "out")
    assert (missing.returncode, "bucket absent does not exist" in missing.stderr) == (2, True)


def test_status_says_when_nothing_is_running():
    done = headrace("status", "--url=http://127.0.0.1:1")
    assert (done.returncode, "is `headrace up` running?" in done.stderr) == (1, True)


def test_every_command_has_examples_and_they_parse():
    commands = dict(get_command(app).commands)
    commands |= {f"job {name}": command for name, command in commands["job"].commands.items()}
    assert {name for name, command in commands.items() if not command.hidden} == set(EXAMPLES)
    for example in (example for examples in EXAMPLES.values() for example in examples):
        _, name, *args = shlex.split(example)
        name = f"job {args.pop(0)}" if name == "job" else name
        commands[name].make_context(name, args)


def test_the_shell_completes_commands():
    asking = {"_HEADRACE_COMPLETE": "complete_bash", "COMP_WORDS": "headrace lo", "COMP_CWORD": "1"}
    assert sorted(headrace(env=asking).stdout.split()) == ["load", "logs"]
