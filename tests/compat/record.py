"""Writes the fixtures in release/ from the release itself.

    git clone . ../release && git -C ../release checkout e0fbdc6
    python3 -m venv ../release/.venv
    ../release/.venv/bin/pip install -c ../release/requirements.lock -e ../release
    .venv/bin/python -m tests.compat.record ../release

Run it after adding a probe or a manifest. A failing test is never a reason to run it.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import yaml

from tests.compat import probes, server_probes, stubs
from tests.compat.checkout import Checkout
from tests.compat.compare import FIXTURES, unpinned
from tests.testbed import isolate
from tests.testbed.release import COMMIT
from tests.testbed.waiting import wait_until

# Without a cluster no job gets this far, so the release's own classes write these records.
_ADVANCE_JOB = """
import json, sys
from training.course import State
from training.record import Record
record = Record.of(json.loads(sys.argv[1]))
failure = dict(attempt=3, retries=2, began_s=1.5, failed_rank="worker-0", last_lines=("a", "b"))
states = {
    "suspended": record.state,
    "restarting": State("Restarting", "worker-0 exited with 137", resume_s=4e9, **failure),
    "failed": State("Failed", "worker-0 exited with 3", ended_s=9.5, exit_code=3, **failure),
    "succeeded": State("Succeeded", began_s=1.5, ended_s=9.5, exit_code=0),
}
print(json.dumps({name: record._replace(state=state).data() for name, state in states.items()}))
"""


def save(name, content):
    plain = json.loads(json.dumps(content))  # without shared parts, which YAML would alias
    text = yaml.safe_dump(plain, sort_keys=False, default_flow_style=None, width=160)
    (FIXTURES / f"{name}.yaml").write_text(f"# Recorded from {COMMIT[:7]}. Do not edit.\n{text}")


def record_interfaces(release):
    save("commands", release.introspect("commands"))
    save("command-json", probes.command_json(release))
    save("python-names", release.introspect("python-names"))
    save("local-job", unpinned(release.introspect("local-job"), "message"))
    save("alerts", probes.alerts(release))


def record_cluster(release, scratch):
    services = probes.services(release)
    jobs = {name: probes.job(release, name) for name in probes.JOBS}
    installed = release.objects("install", "--dry-run", *probes.EVERY_SETTING)
    save("services", services)
    save("jobs", jobs)
    lines = sorted(set(_command_lines([*services.values(), *installed])))
    save("pod-commands", release.introspect("parse", json.dumps(lines)))

    kinds = ("CustomResourceDefinition", "ConfigMap", "Deployment")
    stored = [item for item in installed if item["kind"] in kinds]
    stored = [{field: item[field] for field in item if field != "spec"} for item in stored]
    upgraded = probes.upgraded_installation(release, stored, scratch)
    assert upgraded == probes.installation(installed)
    save("installation", {"stored": stored, "upgraded": upgraded})


def _command_lines(objects):
    """Yields the arguments of every `headrace` that these objects' pods and hooks run."""
    for item in objects:
        pod = item.get("spec", {}).get("template", {}).get("spec", {})
        for container in [*pod.get("initContainers", []), *pod.get("containers", [])]:
            if "headrace" in container["image"]:
                yield tuple(container["args"])
            if hook := container.get("lifecycle", {}).get("preStop", {}).get("exec"):
                yield tuple(hook["command"][1:])


def record_job_records(release, scratch):
    *_, rendered = release.objects("job", "render", probes.MANIFESTS / "jobs" / "pytorch.yaml")
    advance = [release.python, "-P", "-c", _ADVANCE_JOB, json.dumps(rendered)]
    stored = []
    for name, data in json.loads(subprocess.check_output(advance)).items():
        labels = rendered["metadata"]["labels"] | {"headrace.dev/job": name}
        metadata = rendered["metadata"] | {"name": f"{name}-record", "labels": labels}
        stored.append(rendered | {"metadata": metadata, "data": data})
    save("job-records", {"stored": stored, "read": probes.job_records(release, stored, scratch)})


def record_servers(release, scratch):
    for name, observed in server_probes.replica_and_gateway(release).items():
        save(name, observed)
    save("gang-rank", server_probes.gang_rank(release))
    save("up", server_probes.up(release, scratch))


def record_load_files(release, scratch):
    """Keeps the files that `record_servers` left in `scratch`, and a simulation's."""
    live, profile = (
        Path(shutil.copy(scratch / name, FIXTURES)) for name in ("load.jsonl", "profile.json")
    )
    simulated = FIXTURES / "simulate.jsonl"
    release.run("simulate", probes.SYNTHETIC, "--steps=4s@2", f"--records={simulated}")
    save("report", probes.report(release, [live, simulated]))
    save("profile-use", {"lone_request_s": probes.lone_request_s(release, profile)})


def record_weight_cache(release, scratch):
    cache = scratch / "cache"
    with stubs.serving(probes.bucket()) as url, probes.sidecar(release, scratch, url) as replica:
        digest = replica.http.get("/status").json()["weights_digest"]
        wait_until(lambda: not list(cache.rglob("unsynced")), "the weights to reach the disk")
    paths = sorted(filter(Path.is_file, cache.rglob("*")))
    files = {str(path.relative_to(cache)): path.read_text() for path in paths}
    save("weight-cache", {"weights_digest": digest, "files": files})


def main(root):
    head = subprocess.check_output(["git", "-C", root, "rev-parse", "HEAD"], text=True).strip()
    if head != COMMIT:
        sys.exit(f"{root} is at {head[:7]}, and the release is {COMMIT[:7]}")
    isolate()
    release = Checkout(root, str(root / ".venv" / "bin" / "python"))
    FIXTURES.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        record_interfaces(release)
        record_cluster(release, scratch)
        record_job_records(release, scratch)
        record_servers(release, scratch)
        record_load_files(release, scratch)
        record_weight_cache(release, scratch)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
